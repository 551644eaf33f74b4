// The panel that describes the selected step.
const detail = byId("detail");
const SIGNS = { added: "+", modified: "~", removed: "−" };
const CHANGES = {
  unchanged: "Nothing: the state is the same.",
  empty: "No file's content changed.",
  redacted: "Redacted.",
  unavailable: "Not known.",
  referenced: "Not included in this Bundle.",
};
const LINES = { "+": "added", "-": "removed", "@": "quiet" }, MOST_MARKED = 2000;

// The text, with what was searched for marked.
function write(parent, text) {
  let at = 0, marked = 0;
  for (const found of wanted ? text.matchAll(wanted) : []) {
    if (marked++ === MOST_MARKED) break;
    parent.append(text.slice(at, found.index));
    add(parent, "mark", "", found[0]);
    at = found.index + found[0].length;
  }
  parent.append(text.slice(at));
}

function noteCut(parent, text, command) {
  if (cutTexts.has(text)) add(parent, "p", "cut", `The middle was cut, and is not searched. All of it: trajctl ${command}`);
}

function section(heading, text, className, command) {
  if (!texts[text]) return;
  add(detail, "h3", "", heading);
  noteCut(detail, text, command);
  write(add(detail, "pre", className), texts[text]);
}

function addTarget(target) {
  const row = add(detail, "p", "target"), code = add(row, "code", "", target), button = add(row, "button", "", "Copy");
  button.id = "copy";
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(target);
      button.textContent = "Copied";
    } catch { // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
  };
}

function addChanges(cell, target) {
  add(detail, "h3", "", "Changed files");
  const list = add(detail, "ul", "paths");
  for (const [how, path, patch] of cell.paths) {
    write(add(list, "li", how, `${SIGNS[how]} `), path);
    if (!texts[patch]) continue;
    const item = add(list, "li");
    noteCut(item, patch, `show -p --folder / ${target}`);
    const block = add(item, "pre", "patch");
    for (const text of texts[patch].split(/(?<=\n)/)) write(add(block, "span", LINES[text[0]]), text);
  }
  if (cell.more) add(list, "li", "quiet", `and ${cell.more} more`);
  if (!cell.paths.length) add(detail, "p", "quiet", CHANGES[cell.changes]);
  else if (cell.more || cell.paths.some(([, , patch]) => !texts[patch])) {
    add(detail, "p", "quiet", `The whole patch: trajctl show -p --folder / ${target}`);
  }
}

function addJudgements(heading, marks, lane) {
  if (marks.length) add(detail, "h3", "", heading);
  for (const mark of marks) {
    if (!texts[mark.output]) {
      addMark(add(detail, "p", "facts"), mark);
      continue;
    }
    const check = add(detail, "details", "facts");
    addMark(add(check, "summary"), mark);
    noteCut(check, mark.output, `record list ${lane.id} --json`);
    write(add(check, "pre"), texts[mark.output]);
    check.open = failed(mark) || check.querySelector("mark") !== null;
  }
}

function describeStep(lane, cell) {
  const target = `${lane.id}@${cell.number}`, whole = `show ${target}`;
  add(detail, "h2", "", `Step ${cell.number} of ${lane.name}`);
  addTarget(target);
  const facts = add(detail, "p", "facts");
  const time = cell.took && (cell.how === "hit" ? `, saved ${cell.took}` : ` in ${cell.took}`);
  add(facts, "span", `mark ${cell.how}`, (cell.how === "hit" ? "cache hit" : HOW[cell.how]) + time);
  if (texts[cell.failure]) add(facts, "span", "mark fail", texts[cell.failure]);
  for (const credit of ofKind(cell.marks, "reward")) addMark(facts, credit, true);
  add(detail, "p", "quiet", texts[cell.reason]);
  section("The agent said", cell.message, "message", `record list ${lane.id} --json`);
  section("Command", cell.command, "", whole);
  addChanges(cell, target);
  section("Output", cell.stdout, "", whole);
  section("Errors", cell.stderr, "errors", whole);
  if (cell !== lane.cells.at(-1)) addJudgements("Checks of this step", ofKind(cell.marks, "verifier"), lane);
  const others = cell.joins ? [cell.joins] : (cell.joined ?? []);
  if (others.length) add(detail, "h3", "", "Same files, by another route");
  for (const other of others.slice(0, 100)) {
    add(detail, "button", "link", `${lanes[other[0]].name}, step ${cellAt(other).number}`).onclick = () => select(other);
  }
}

function describe([row, index]) {
  const lane = lanes[row], cell = lane.cells[index];
  detail.replaceChildren();
  if (cell) describeStep(lane, cell);
  else {
    add(detail, "h2", "", `${lane.name} took no step`);
    addTarget(lane.id);
  }
  if (cell === lane.cells.at(-1)) addJudgements("How the rollout was judged", [...lane.rewards, ...lane.verdicts], lane);
  if (cell) section("State", cell.state, "state");
  detail.scrollTop = 0;
}
