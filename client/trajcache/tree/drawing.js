// A row for each branch and a column for each step. Only what is in view exists in the document.
const [view, canvas, lines, cells, rollouts] = ["view", "canvas", "lines", "cells", "rollouts"].map(byId);
const COLUMN = 178, ROW = 76, WIDTH = 158, HEIGHT = 46, TOP = 22, END = 330, MOST_VERDICTS = 6;
const GUTTER = rollouts.offsetWidth;
const x = (row, index) => GUTTER + 36 + (lanes[row].start + index) * COLUMN;
const y = (row) => TOP + row * ROW;

function put(element, left, top) {
  element.style.left = `${left}px`;
  element.style.top = `${top}px`;
  return element;
}

function line(className, path) {
  const element = lines.appendChild(document.createElementNS(lines.namespaceURI, "path"));
  element.setAttribute("class", className);
  element.setAttribute("d", path);
}

function addTally(parent, checks) {
  const bad = checks.filter(failed).length;
  if (bad) add(parent, "span", "mark check", `✗ ${bad}`).title = counted(bad, "failed check");
  if (checks.length > bad) add(parent, "span", "mark pass", `✓ ${checks.length - bad}`).title = "passed checks";
}

function drawCell(row, index) {
  const cell = lanes[row].cells[index];
  const button = put(add(cells, "button", `cell ${cell.how}`), x(row, index), y(row));
  button.tabIndex = -1;
  button.classList.toggle("failed", texts[cell.failure] !== "");
  if (cell.letter) add(button, "span", "meeting", `= ${cell.letter}`);
  button.classList.toggle("selected", selected !== null && cellAt(selected) === cell);
  if (matches) button.classList.add(matches.has(cell) ? "match" : "faded");
  add(button, "code", "", texts[cell.command].slice(0, 80));
  const facts = add(button, "small");
  add(facts, "b", "", HOW[cell.how]);
  add(facts, "span", "", cell.took);
  const count = cell.paths.length + cell.more;
  if (texts[cell.failure]) add(facts, "em", "", texts[cell.failure]);
  else if (count) add(facts, "i", "", counted(count, "file"));
  const tags = add(button, "span", "tags"), credits = ofKind(cell.marks, "reward");
  if (credits.length) add(tags, "span", "mark credit", `◆ ${credits.map((each) => each.value).join(", ")}`);
  if (index < lanes[row].cells.length - 1) addTally(tags, ofKind(cell.marks, "verifier"));
  button.onclick = () => select([row, index]);
}

// It stays in view however far the steps are scrolled.
function drawRollout(row) {
  const lane = lanes[row], reward = rewardOf(lane) ?? lane.rewards.at(-1);
  const button = put(add(rollouts, "button", "rollout"), 0, y(row) - (ROW - HEIGHT) / 2);
  button.tabIndex = -1;
  button.classList.toggle("chosen", selected?.[0] === row);
  button.classList.toggle("best", ranked.length > 0 && scoreOf(row) === scoreOf(ranked[0]));
  button.onclick = () => select(lastOf(row));
  const head = add(button, "span", "head"), score = add(button, "span", "score");
  add(head, "span", "name", lane.name).title = lane.id;
  addTally(head, ofKind(lane.verdicts, "verifier"));
  if (!reward) return add(score, "span", "policy", lane.fork ? "no reward" : `from ${lane.state}`);
  add(score, "b", "value", `★ ${reward.value}`).title = reward.value;
  add(score, "span", "policy", reward.name).title = reward.name;
  if (lane.rewards.length > 1) add(score, "span", "others", `+${lane.rewards.length - 1} more`);
}

function drawLane(row, left, right) {
  const lane = lanes[row], middle = y(row) + HEIGHT / 2, count = lane.cells.length;
  line("", `M${Math.max(left, x(row, 0) - 10)} ${middle}H${Math.min(right, x(row, count) - (count ? 30 : 0))}`);
  const first = Math.max(0, Math.floor((left - x(row, 0)) / COLUMN));
  for (let index = first; index < count && x(row, index) < right; index++) drawCell(row, index);
  const end = put(add(cells, "div", "end"), x(row, count) - (count ? 10 : 0), y(row));
  if (!count) add(end, "span", "mark", "no steps");
  const shown = lane.verdicts.length > MOST_VERDICTS ? MOST_VERDICTS - 1 : MOST_VERDICTS;
  for (const mark of lane.verdicts.slice(0, shown)) addMark(end, mark);
  if (lane.verdicts.length > shown) add(end, "span", "mark", `+${lane.verdicts.length - shown} more`);
}

function draw() {
  const left = view.scrollLeft - COLUMN, right = left + view.clientWidth + 2 * COLUMN;
  const top = Math.max(0, Math.floor(view.scrollTop / ROW) - 1);
  const bottom = Math.min(lanes.length, top + Math.ceil(view.clientHeight / ROW) + 2);
  cells.replaceChildren();
  lines.replaceChildren();
  rollouts.replaceChildren();
  const stems = new Map(); // Siblings share one stem, drawn as far as the last of them.
  lanes.forEach((lane, row) => {
    if (lane.fork && row >= top && lane.fork[0] < bottom) stems.set(String(lane.fork), row);
  });
  for (const row of stems.values()) {
    const from = Math.max(top - 1, lanes[row].fork[0]);
    line("", `M${x(row, 0) - 20} ${y(from) + HEIGHT / 2}h8V${y(Math.min(row, bottom)) + HEIGHT / 2 - 8}`);
  }
  for (let row = top; row < bottom; row++) {
    const edge = x(row, 0), middle = y(row) + HEIGHT / 2;
    if (lanes[row].fork) line("", `M${edge - 12} ${middle - 8}q0 8 8 8`);
    else line("root", `M${edge - 14} ${middle}h0`);
    drawLane(row, left, right);
    drawRollout(row);
  }
}

// A rollout's last step brings its verdicts along, as far as they fit beside it.
function reveal([row, index]) {
  const clamp = (now, start, end, room) => Math.min(Math.max(now, end - room), start);
  const left = x(row, Math.max(index, 0)), beyond = index === lastOf(row)[1] && lanes[row].verdicts.length ? END : 0;
  view.scrollLeft = clamp(view.scrollLeft, left - GUTTER - 36, left + COLUMN + beyond, view.clientWidth);
  view.scrollTop = clamp(view.scrollTop, y(row) - TOP, y(row) + ROW, view.clientHeight);
}
