// Text from kernels and files becomes text nodes only, and never markup.
"use strict";

const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const data = JSON.parse(byId("data").textContent);
const number = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const chosen = () => byId("check").selectedIndex;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/** The contents are made on opening, since a census has far too many to make at once. */
function disclosure(className, summary, contents) {
  const details = make("details", className, summary);
  details.addEventListener("toggle", () => details.append(...contents()), { once: true });
  return details;
}

// Survivors

const CONTEXT_LINES = 3;
const SHORTEST_FOLD = 4;
const MOST_PARTS = 6;
const shortNames = withFewestFolders(data.files.map((file) => file.name));
let survivorsByFile = new Map();

/** By each path, the shortest end of it that no other has. */
function withFewestFolders(paths) {
  const end = (path, parts) => path.split(/[\\/:]/).slice(-parts).join("/");
  const names = new Map(paths.map((path) => [path, path]));
  for (let parts = 1, left = paths; left.length && parts <= MOST_PARTS; parts++) {
    const groups = [...grouped(left, (path) => end(path, parts))];
    for (const [name, [path, other]] of groups) if (other === undefined) names.set(path, name);
    left = groups.flatMap(([, own]) => (own.length > 1 ? own : []));
  }
  return names;
}

function filterSurvivors() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const [family, cause, onlyNew] = [byId("family").value, byId("cause").value, byId("only-new").checked];
  const misses = data.checks[chosen()]?.misses ?? [];
  const survivors = misses
    .map(([at, cause, isNew]) => ({ ...data.faults[at], cause, isNew }))
    .filter((each) => (!family || each.family === family) && (!cause || each.cause === cause))
    .filter((each) => (each.isNew || !onlyNew) && mentions(each, words));
  survivorsByFile = grouped(survivors, (each) => each.file);

  const files = byId("files");
  const shown = files.value;
  const mostFirst = [...survivorsByFile].sort(([, ours], [, theirs]) => theirs.length - ours.length);
  const label = (file, own) => `${shortNames.get(file)} (${number(own.length)})`;
  files.replaceChildren(...mostFirst.map(([file, own]) => new Option(label(file, own), file)));
  files.value = survivorsByFile.has(shown) ? shown : mostFirst[0]?.[0];
  byId("matches").textContent = `${number(survivors.length)} of ${counted(misses.length, "survivor")}`;
  byId("browser").hidden = !survivors.length;
  showSource();
}

function mentions(fault, words) {
  const text = () => [fault.id, fault.rule, fault.file, fault.before, fault.after].join("\n").toLowerCase();
  return words.every((word) => text().includes(word));
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return groups;
}

function showSource() {
  const name = byId("files").value;
  const lines = data.files.find((file) => file.name === name)?.lines ?? [];
  const marks = grouped(survivorsByFile.get(name) ?? [], (each) => each.line);
  const isNear = (at) => Array.from({ length: 2 * CONTEXT_LINES + 1 }, (_, step) => at + step - CONTEXT_LINES)
    .some((near) => near > 0 && marks.has(near));
  const plain = (at) => codeLine("div", at, lines[at - 1]);

  const parts = [make("h3", "", name)];
  if (marks.has(0)) parts.push(markedLine("", "Edits of code that this source no longer has", marks.get(0)));
  for (let at = 1; at <= lines.length; ) {
    const far = [];
    while (at <= lines.length && !isNear(at)) far.push(at++);
    if (far.length >= SHORTEST_FOLD) {
      parts.push(disclosure("fold", make("summary", "", counted(far.length, "line")), () => far.map(plain)));
    } else {
      parts.push(...far.map(plain));
    }
    for (; at <= lines.length && isNear(at); at++) {
      parts.push(marks.has(at) ? markedLine(at, lines[at - 1], marks.get(at)) : plain(at));
    }
  }
  byId("source").replaceChildren(...parts);
  byId("source").scrollTop = 0;
}

function codeLine(tag, at, code) {
  return make(tag, "line", make("span", "at", at), make("code", "", code));
}

function markedLine(at, code, survivors) {
  const summary = codeLine("summary", at, code);
  if (survivors.some((each) => each.isNew)) summary.append(make("span", "tag new", "new"));
  const count = make("span", "count", number(survivors.length));
  count.title = count.ariaLabel = counted(survivors.length, "survivor");
  summary.append(count);
  return disclosure("marked", summary, () => survivors.map((each, position) => faultCard(each, position === 0)));
}

function faultCard(fault, open) {
  const summary = make("summary", "", make("b", "", fault.rule), make("code", "quiet", fault.id));
  summary.append(make("span", "tag", fault.family), make("span", "tag", fault.cause));
  if (fault.isNew) summary.append(make("span", "tag new", "new"));
  const side = (className, sign, code) => make("pre", className, code.replace(/^/gm, `${sign} `));
  const fact = (term, ...content) => [make("dt", "", term), make("dd", "", ...content)];
  const card = disclosure("fault", summary, () => [
    side("removed", "-", fault.before),
    side("added", "+", fault.after),
    make(
      "dl",
      "",
      ...fact("Witness", make("code", "", fault.witness), make("div", "", fault.effect)),
      ...fact("Cause", data.causes[fault.cause]),
      ...(fault.replay ? fact("Replay", ...copyable(fault.replay)) : []),
    ),
  ]);
  card.open = open;
  return card;
}

function copyable(command) {
  const [code, button] = [make("code", "", command), make("button", "", "Copy")];
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code);
    }
  });
  return [code, button];
}

// Controls

function showCheck() {
  const position = String(chosen());
  for (const part of all("[data-check]")) part.hidden = part.dataset.check !== position;
  for (const row of all("[data-row]")) row.ariaCurrent = row.dataset.row === position ? "true" : null;
  for (const name of all("[data-name]")) name.textContent = data.checks[chosen()]?.name ?? name.textContent;
  filterSurvivors();
}

function choose({ choose: position, family }) {
  byId("check").selectedIndex = Number(position);
  if (family) {
    [byId("family").value, byId("cause").value, byId("search").value] = [family, "", ""];
    byId("family").focus({ preventScroll: true });
  }
  showCheck();
  if (family) byId("survivors").scrollIntoView();
}

/** The heat map is one stop for Tab, and the arrows move within it. */
function moveInHeatMap(event) {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step) return;
  event.preventDefault();
  const [rows, from] = [event.currentTarget.rows, event.target.closest("td")];
  for (let far = 1; ; far++) {
    const cell = rows[from.parentElement.rowIndex + far * step[0]]?.cells[from.cellIndex + far * step[1]];
    if (!cell) return;
    const button = cell.querySelector("button");
    if (button) {
      [event.target.tabIndex, button.tabIndex] = [-1, 0];
      return button.focus();
    }
  }
}

function shortcut(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  const step = { j: 1, k: -1 }[event.key];
  if (event.key === "/") {
    event.preventDefault();
    byId("search").focus();
  } else if (step) {
    const marked = all(".marked");
    const at = marked.findIndex((line) => line.contains(event.target));
    marked[at < 0 ? 0 : at + step]?.firstChild.focus();
  }
}

byId("cause").append(...Object.keys(data.causes).map((cause) => new Option(cause, cause)));
byId("check").addEventListener("change", showCheck);
for (const id of ["search", "family", "cause", "only-new"]) byId(id).addEventListener("input", filterSurvivors);
byId("files").addEventListener("change", showSource);
for (const button of all("[data-choose]")) button.addEventListener("click", () => choose(button.dataset));
document.querySelector(".heat")?.addEventListener("keydown", moveInHeatMap);
document.querySelector(".heat button")?.setAttribute("tabindex", "0");
document.addEventListener("keydown", shortcut);
showCheck();
requestAnimationFrame(() => setTimeout(() => (document.body.dataset.readyAfter = Math.round(performance.now()))));
