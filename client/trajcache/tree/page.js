"use strict";
// A row for each branch and a column for each step. Only what is in view exists in the document.
const { title, summary, lanes, texts } = JSON.parse(document.getElementById("data").textContent);
const [view, canvas, lines, cells, detail, search, found] =
  ["view", "canvas", "lines", "cells", "detail", "search", "found"].map((id) => document.getElementById(id));
const COLUMN = 178, ROW = 76, WIDTH = 158, HEIGHT = 46, LEFT = 40, TOP = 34;
const HOW = { executed: "ran", hit: "hit", files: "files", input: "message", reported: "reported" };
const SIGNS = { added: "+", modified: "~", removed: "−" };
const CHANGES = {
  unchanged: "Nothing: the state is the same.",
  empty: "No file's content changed.",
  redacted: "Redacted.",
  unavailable: "Not known.",
  referenced: "Not included in this Bundle.",
};
const x = (row, index) => LEFT + (lanes[row].start + index) * COLUMN;
const y = (row) => TOP + row * ROW;
const cellAt = ([row, index]) => lanes[row].cells[index];
const places = lanes.flatMap((lane, row) => lane.cells.map((_, index) => [row, index]));
for (const place of places.filter((each) => cellAt(each).joins)) (cellAt(cellAt(place).joins).joined ??= []).push(place);
const meetings = places.filter((place) => cellAt(place).joined).map(cellAt);
meetings.forEach((cell, at) => {
  cell.letter = String.fromCharCode(65 + (at % 26)) + (at < 26 ? "" : Math.floor(at / 26));
  for (const place of cell.joined) cellAt(place).letter = cell.letter;
});
let selected = null, matches = null;

function add(parent, tag, className, text) {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  if (text !== undefined) element.textContent = text;
  return element;
}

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

function addMarks(parent, marks) {
  for (const [kind, name, value] of marks) {
    const verdict = kind === "verifier" ? (value === "pass" ? " pass" : " fail") : "";
    const text = { reward: `★ ${value}`, verifier: `${name}: ${value}`, outcome: value }[kind];
    add(parent, "span", `mark ${kind}${verdict}`, text).title = `${kind}: ${name}`;
  }
}

function drawCell(row, index) {
  const cell = lanes[row].cells[index];
  const button = put(add(cells, "button", `cell ${cell.how}`), x(row, index), y(row));
  button.tabIndex = -1;
  button.classList.toggle("failed", texts[cell.failure] !== "");
  if (cell.letter) add(button, "span", "meeting", `= ${cell.letter}`);
  button.classList.toggle("selected", selected !== null && cellAt(selected) === cell);
  button.classList.toggle("faded", matches !== null && !matches.has(cell));
  add(button, "code", "", texts[cell.command].slice(0, 80));
  const facts = add(button, "small");
  add(facts, "b", "", HOW[cell.how]);
  add(facts, "span", "", cell.took);
  const count = cell.paths.length + cell.more;
  if (texts[cell.failure]) add(facts, "em", "", texts[cell.failure]);
  else if (count) add(facts, "i", "", `${count} ${count === 1 ? "file" : "files"}`);
  if (index < lanes[row].cells.length - 1 && cell.marks.length) add(button, "span", "flag", "★");
  button.onclick = () => select([row, index]);
}

function drawLane(row, left, right) {
  const lane = lanes[row], middle = y(row) + HEIGHT / 2, count = lane.cells.length;
  const label = put(add(cells, "div", "label", lane.name), x(row, 0), y(row) - 18);
  if (!lane.fork) add(label, "span", "", `from ${lane.state}`);
  line("", `M${Math.max(left, x(row, 0) - 10)} ${middle}H${Math.min(right, x(row, count) - (count ? 30 : 0))}`);
  const first = Math.max(0, Math.floor((left - x(row, 0)) / COLUMN));
  for (let index = first; index < count && x(row, index) < right; index++) drawCell(row, index);
  const end = put(add(cells, "div", "end"), x(row, count) - (count ? 10 : 0), y(row));
  if (!count) add(end, "span", "mark", "no steps");
  addMarks(end, [...(lane.cells.at(-1)?.marks ?? []), ...lane.marks]);
}

function draw() {
  const left = view.scrollLeft - COLUMN, right = left + view.clientWidth + 2 * COLUMN;
  const top = Math.max(0, Math.floor(view.scrollTop / ROW) - 1);
  const bottom = Math.min(lanes.length, top + Math.ceil(view.clientHeight / ROW) + 2);
  cells.replaceChildren();
  lines.replaceChildren();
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
  }
}

function section(heading, text, className) {
  if (!text) return;
  add(detail, "h3", "", heading);
  add(detail, "pre", className, text);
}

function describe([row, index]) {
  const lane = lanes[row], cell = lane.cells[index];
  detail.replaceChildren();
  add(detail, "h2", "", `Step ${cell.number} of ${lane.name}`).title = lane.id;
  const facts = add(detail, "p", "facts");
  const time = cell.took && (cell.how === "hit" ? `, saved ${cell.took}` : ` in ${cell.took}`);
  add(facts, "span", `mark ${cell.how}`, (cell.how === "hit" ? "cache hit" : HOW[cell.how]) + time);
  if (texts[cell.failure]) add(facts, "span", "mark fail", texts[cell.failure]);
  addMarks(facts, cell.marks);
  add(detail, "p", "quiet", texts[cell.reason]);
  section("The agent said", texts[cell.message], "message");
  section("Command", texts[cell.command]);
  section("Output", texts[cell.stdout]);
  section("Errors", texts[cell.stderr], "errors");
  add(detail, "h3", "", "Changed files");
  const list = add(detail, "ul", "paths");
  for (const [how, path] of cell.paths) add(list, "li", how, `${SIGNS[how]} ${path}`);
  if (cell.more) add(list, "li", "quiet", `and ${cell.more} more`);
  if (!cell.paths.length) add(detail, "p", "quiet", CHANGES[cell.changes]);
  const others = cell.joins ? [cell.joins] : (cell.joined ?? []);
  if (others.length) add(detail, "h3", "", "Same files, by another route");
  for (const other of others.slice(0, 100)) {
    add(detail, "button", "link", `${lanes[other[0]].name}, step ${cellAt(other).number}`).onclick = () => select(other);
  }
  section("Target", `${lane.id}@${cell.number}`, "state");
  section("State", texts[cell.state], "state");
}

function select(place) {
  selected = place;
  const clamp = (now, at, size, room) => Math.min(Math.max(now, at + size + 40 - room), at - 40);
  view.scrollLeft = clamp(view.scrollLeft, x(...place), WIDTH, view.clientWidth);
  view.scrollTop = clamp(view.scrollTop, y(place[0]), HEIGHT, view.clientHeight);
  history.replaceState(null, "", `#${place[0]}.${place[1]}`);
  describe(place);
  draw();
  if (document.activeElement !== search) view.focus({ preventScroll: true });
}

function neighbour([row, index], key) {
  if (key === "ArrowLeft") return index ? [row, index - 1] : lanes[row].fork;
  if (key === "ArrowRight") return [row, index + 1];
  const step = key === "ArrowDown" ? 1 : -1, column = lanes[row].start + index;
  do row += step; while (lanes[row]?.cells.length === 0);
  return lanes[row] && [row, Math.max(0, Math.min(column - lanes[row].start, lanes[row].cells.length - 1))];
}

view.onkeydown = (event) => {
  if (!selected || !event.key.startsWith("Arrow")) return;
  event.preventDefault();
  const place = neighbour(selected, event.key);
  if (place && cellAt(place)) select(place);
};

search.oninput = () => {
  const wanted = search.value.toLowerCase(), has = (text) => text.toLowerCase().includes(wanted);
  const inText = texts.map(has);
  const fits = (cell) =>
    inText[cell.command] || inText[cell.stdout] || inText[cell.stderr] || cell.paths.some(([, path]) => has(path));
  matches = wanted ? new Set(places.map(cellAt).filter(fits)) : null;
  found.textContent = matches ? `${matches.size} found` : "";
  draw();
};

search.onkeydown = (event) => {
  if (event.key !== "Enter" || !matches?.size) return;
  const hits = places.filter((place) => matches.has(cellAt(place)));
  select(hits.find(([row, index]) => (row - selected[0] || index - selected[1]) > 0) ?? hits[0]);
};

document.getElementById("title").textContent = title;
document.getElementById("summary").textContent = summary;
document.title = `Rollout tree ${title}`;
const columns = lanes.reduce((most, lane) => Math.max(most, lane.start + lane.cells.length), 0);
canvas.style.width = `${LEFT + columns * COLUMN + 190}px`;
canvas.style.height = `${y(lanes.length)}px`;
view.onscroll = window.onresize = draw;
const linked = location.hash.slice(1).split(".").map(Number);
if (lanes[linked[0]]?.cells[linked[1]]) select(linked);
else if (places.length) select(places[0]);
else draw();
