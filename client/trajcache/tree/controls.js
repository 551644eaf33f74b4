// Selecting, the keys, ranking and search.
const [search, found, best, next, chooser] = ["search", "found", "best", "next", "policy"].map(byId);
const exists = (place) => Boolean(lanes[place?.[0]]) && (Boolean(cellAt(place)) || (place[1] === -1 && !lanes[place[0]].cells.length));
let visited = false; // Whether Enter has gone to a match of the present search.

function select(place) {
  selected = place;
  reveal(place);
  history.replaceState(null, "", `#${place[0]}.${place[1]}`);
  describe(place);
  draw();
  if (document.activeElement !== search) view.focus({ preventScroll: true });
}

function inRow(row) {
  const column = lanes[selected[0]].start + selected[1];
  return lanes[row] && [row, Math.min(Math.max(0, column - lanes[row].start), lastOf(row)[1])];
}

const byRank = (rank) => (ranked.length ? lastOf(ranked[rank % ranked.length]) : null);
const MOVES = {
  ArrowLeft: ([row, index]) => (index > 0 ? [row, index - 1] : lanes[row].fork),
  ArrowRight: ([row, index]) => [row, index + 1],
  ArrowUp: ([row]) => inRow(row - 1),
  ArrowDown: ([row]) => inRow(row + 1),
  Home: ([row]) => [row, Math.min(0, lastOf(row)[1])],
  End: ([row]) => lastOf(row),
  b: () => byRank(0),
  n: ([row]) => byRank(ranked.indexOf(row) + 1),
};

function move(key) {
  const place = MOVES[key](selected);
  if (exists(place)) select(place);
}

view.onkeydown = (event) => {
  if (!selected || !Object.hasOwn(MOVES, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  move(event.key);
};
best.onclick = () => move("b");
next.onclick = () => move("n");

chooser.onchange = () => {
  rankBy(policies[chooser.selectedIndex]);
  best.textContent = ranked.length ? `Best ★ ${rewardOf(lanes[ranked[0]]).value}` : "Best";
  best.disabled = next.disabled = !ranked.length;
  draw();
};

function textsOf([row, index]) {
  const cell = cellAt([row, index]), patches = cell.paths.map(([, , patch]) => patch);
  return [cell.message, cell.command, cell.stdout, cell.stderr, ...patches, ...cell.marks.map((mark) => mark.output)];
}

search.oninput = () => {
  wanted = search.value ? new RegExp(search.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu") : null;
  matches = null;
  visited = false;
  found.textContent = "";
  if (wanted) {
    const has = (text) => text.search(wanted) >= 0, inText = texts.map(has);
    const fits = (place) => textsOf(place).some((text) => inText[text]) || cellAt(place).paths.some(([, path]) => has(path));
    matches = new Set(places.filter(fits).map(cellAt));
    const partial = places.filter((place) => cellAt(place).more || textsOf(place).some((text) => cutTexts.has(text))).length;
    found.textContent = `Found in ${counted(matches.size, "step")}.${matches.size ? " Enter goes to the next." : ""}`;
    if (partial) add(found, "span", "cut", ` In ${counted(partial, "step")}, some text was cut and is not searched.`);
  }
  if (selected) describe(selected);
  draw();
};

search.onkeydown = (event) => {
  if (event.key === "Escape") view.focus({ preventScroll: true });
  if (event.key !== "Enter" || !matches?.size) return;
  const hits = places.filter((place) => matches.has(cellAt(place))), way = event.shiftKey ? -1 : 1;
  if (event.shiftKey) hits.reverse();
  select(hits.find(([row, index]) => way * (row - selected[0] || index - selected[1]) >= (visited ? 1 : 0)) ?? hits[0]);
  visited = true;
  detail.querySelector("mark")?.scrollIntoView({ block: "center" });
};

byId("title").textContent = title;
byId("summary").textContent = summary;
document.title = `Rollout tree ${title}`;
canvas.style.width = `${lanes.reduce((most, lane, row) => Math.max(most, x(row, Math.max(1, lane.cells.length))), 0) + END}px`;
canvas.style.height = `${y(lanes.length)}px`;
view.onscroll = window.onresize = draw;
for (const name of policies) add(chooser, "option", "", name);
byId("ranking").hidden = !policies.length;
chooser.onchange();
const start = [location.hash.slice(1).split(".").map((part) => Number(part || NaN)), places[0], [0, -1]].find(exists);
if (start) select(start);
