"use strict";
// The page's data, and what the reader has chosen. A place is a lane's row and a step's index; -1 is the lane's start.
const byId = (id) => document.getElementById(id);
const { title, summary, lanes, texts, cut } = JSON.parse(byId("data").textContent);
const cutTexts = new Set(cut);
const HOW = { executed: "ran", hit: "hit", files: "files", input: "message", reported: "reported" };
const cellAt = ([row, index]) => lanes[row].cells[index];
const places = lanes.flatMap((lane, row) => lane.cells.map((_, index) => [row, index]));
for (const place of places.filter((each) => cellAt(each).joins)) (cellAt(cellAt(place).joins).joined ??= []).push(place);
const meetings = places.filter((place) => cellAt(place).joined).map(cellAt);
meetings.forEach((cell, at) => {
  cell.letter = String.fromCharCode(65 + (at % 26)) + (at < 26 ? "" : Math.floor(at / 26));
  for (const place of cell.joined) cellAt(place).letter = cell.letter;
});

const ofKind = (marks, kind) => marks.filter((mark) => mark.kind === kind);
const failed = (check) => check.value !== "pass";
const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const lastOf = (row) => [row, lanes[row].cells.length - 1];
for (const lane of lanes) {
  lane.rewards = ofKind(lane.marks, "reward");
  // A rollout is judged by the checks of its last state. Earlier ones belong to their steps.
  const checks = ofKind([...(lane.cells.at(-1)?.marks ?? []), ...lane.marks], "verifier");
  lane.verdicts = [...checks.filter(failed), ...checks.filter((check) => !failed(check)), ...ofKind(lane.marks, "outcome")];
}

// The policy `reward` comes first, as in exports. Then the commonest, and of equals the later, which may sum up the others.
const policyUses = new Map();
for (const { name } of lanes.flatMap((lane) => lane.rewards)) policyUses.set(name, (policyUses.get(name) ?? 0) + 1);
const policies = [...policyUses.keys()].reverse()
  .sort((a, b) => (b === "reward") - (a === "reward") || policyUses.get(b) - policyUses.get(a));

let selected = null, wanted = null, matches = null, policy = null, ranked = [];

const rewardOf = (lane) => lane.rewards.findLast((reward) => reward.name === policy);
const scoreOf = (row) => Number(rewardOf(lanes[row])?.value || NaN);

function rankBy(name) {
  policy = name;
  ranked = lanes.map((_, row) => row).filter((row) => Number.isFinite(scoreOf(row))).sort((a, b) => scoreOf(b) - scoreOf(a));
}

function add(parent, tag, className, text) {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  if (text !== undefined) element.textContent = text;
  return element;
}

function addMark(parent, { kind, name, value }, ofStep = false) {
  const bad = value !== "pass", said = value === "pass" || value === "fail" ? name : `${name}: ${value}`;
  const [look, text] = {
    reward: ofStep ? ["credit", `◆ ${value} ${name}`] : ["reward", `★ ${value} ${name}`],
    verifier: bad ? ["check", `✗ ${said}`] : ["pass", `✓ ${said}`],
    outcome: ["outcome", value],
  }[kind];
  add(parent, "span", `mark ${look}`, text).title = `${kind} ${name}: ${value}`;
}
