// The list of cases, the keys and the buttons.

const ROW_HEIGHT = 24;
const WORDS = { accept: "accepted", reject: "rejected", "": "no verdict" };
const byId = (id) => document.getElementById(id);
const legend = [...byId("classes").children];
const verdicts = new Verdicts(CASES, REVIEW);
const held = new Map(); // the slices of this case and its neighbours
let listed = [], current = null, views = [], leading = 0, isShown = false;
let folder = null, writing = Promise.resolve();

const look = {
  zoom: 1,
  shows: (index) => legend[index - 1].firstChild.checked,
  hasOutlines: () => byId("outlines").checked,
  hasFill: () => byId("fill").checked,
  zoomBy(factor) {
    this.zoom = Math.max(1, Math.min(MOST_ZOOM, this.zoom * factor));
    drawViews();
  },
};

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// The list stays as it is while verdicts are given, so that one can go back to a case.
function filter() {
  const wanted = byId("search").value.toLowerCase(), [flagged, open] = [byId("flagged").checked, byId("open").checked];
  listed = CASES.filter(({ name, flags }) =>
    name.toLowerCase().includes(wanted) && (!flagged || flags.length) && !(open && verdicts.of(name)));
  if (byId("wanted").checked) listed = listed.filter(({ turn }) => turn).sort((a, b) => a.turn - b.turn);
  byId("rows").style.height = `${listed.length * ROW_HEIGHT}px`;
  select(listed.includes(current) ? current : listed[0]);
}

// Only the rows in sight exist.
function drawList() {
  const first = Math.floor(byId("list").scrollTop / ROW_HEIGHT), count = byId("list").clientHeight / ROW_HEIGHT + 2;
  byId("rows").replaceChildren(...listed.slice(first, first + count).map((each, number) => {
    const row = element("div", "", each === current ? "current" : ""), verdict = verdicts.of(each.name);
    row.append(element("span", `${each.rank}. ${each.name}`), element("em", each.flags.length ? "flag" : ""),
      element("span", verdict && WORDS[verdict], verdict));
    row.title = each.name;
    row.style.top = `${(first + number) * ROW_HEIGHT}px`;
    row.onclick = () => select(each);
    return row;
  }));
}

function select(chosen) {
  const isNew = chosen !== current, place = listed.indexOf(chosen), list = byId("list");
  current = chosen;
  const top = place * ROW_HEIGHT;
  list.scrollTop = Math.max(top + 2 * ROW_HEIGHT - list.clientHeight, Math.min(list.scrollTop, top - ROW_HEIGHT));
  describe();
  if (chosen) verdicts.store("current", chosen.name);
  if (isNew) showSlices(chosen, [listed[place + 1], listed[place - 1]].filter(Boolean));
}

function move(by) {
  select(listed[listed.indexOf(current) + by] ?? current);
}

function describe() {
  byId("case").textContent = current ? `${current.rank}. ${current.name}` : "No case passes the filter.";
  const { name, agreement = null, entropy, corrected, flags = [], volumes = [] } = current ?? {};
  const figures = [agreement !== null && `agreement ${agreement.toFixed(3)}`,
    current && (corrected ? "corrected by hand" : `entropy ${entropy.toFixed(3)}`)];
  byId("figures").textContent = figures.filter(Boolean).join(", ");
  byId("flags").textContent = flags.join("; ");
  legend.forEach((label, n) => {
    label.lastChild.textContent = n in volumes ? `${volumes[n].toLocaleString("en")} ${UNIT}` : "";
  });
  const verdict = verdicts.of(name), latest = verdicts.latest(name), inFile = verdicts.fileRow(name);
  Object.assign(byId("verdict"), { textContent: WORDS[verdict], className: verdict });
  if (byId("note").value.trim() !== latest.note) byId("note").value = latest.note;
  let history = "";
  if (latest.verdict && latest.prediction !== current.prediction) {
    history = `An earlier label map was ${WORDS[latest.verdict] ?? "judged"}. Judge this one.`;
  } else if (inFile.verdict && inFile.verdict !== latest.verdict && verdicts.unsaved().includes(name)) {
    history = `review.csv had: ${inFile.verdict}.`;
  }
  byId("history").textContent = history;
  drawList();
  sumUp();
}

function sumUp() {
  const counts = { accept: 0, reject: 0, "": 0 };
  for (const { name } of CASES) counts[verdicts.of(name)]++;
  byId("counts").textContent = `${counts.accept} accepted, ${counts.reject} rejected, ${counts[""]} to go`;
  const unsaved = verdicts.unsaved().length, saved = verdicts.lastSaved();
  let state = "Nothing to save";
  if (unsaved) state = `${unsaved} not saved in review.csv${verdicts.isKept ? "" : ", nor in this browser"}`;
  else if (saved?.edition === verdicts.edition) {
    state = saved.how === "folder" ? "Saved in review.csv" : "Downloaded: move review.csv into this page's folder";
  }
  Object.assign(byId("saving"), { textContent: state, className: unsaved ? "unsaved" : "" });
  document.title = document.title.replace(/^(\(\d+ not saved\) )?/, unsaved ? `(${unsaved} not saved) ` : "");
}

async function showSlices(chosen, neighbours) {
  isShown = false;
  views = [];
  byId("views").replaceChildren();
  if (!chosen) return;
  const load = (each) => held.get(each) ?? held.set(each, loadSlices(each).catch((error) => ({ error }))).get(each);
  for (const [each, loading] of held) {
    if (each === chosen || neighbours.includes(each)) continue;
    held.delete(each);
    loading.then(({ sheet }) => sheet?.close());
  }
  const loading = load(chosen), scan = await loading;
  if (chosen !== current || held.get(chosen) !== loading) return;
  const showPoint = (clicked, voxel) => views.forEach((view) => view !== clicked && view.showNearest(voxel));
  views = (scan.planes ?? []).map((plane) => new View(scan, plane, look, showPoint));
  views.forEach((view, number) => (view.figure.ondblclick = () => lead(number)));
  byId("views").replaceChildren(...(views.length ? views.map((view) => view.figure) : [instead(scan)]));
  lead(leading);
  isShown = true;
  neighbours.forEach(load);
}

function instead({ picture, isStale, error }) {
  const isOld = isStale || (picture && current.corrected);
  const why = isOld ? "The slices in qc/ are of an earlier label map." : "This case has no slices to scroll in qc/.";
  const remedy = "mpv predict draws them when it is run again on this scan; mpv cv draws none.";
  const box = element("div", error ? `This browser cannot show the slices: ${error}` : `${why} ${remedy}`);
  box.id = "instead";
  if (picture && !isOld) box.append(picture);
  return box;
}

function lead(number) {
  if (views.length) leading = number % views.length;
  views.forEach((view, n) => view.figure.classList.toggle("leading", n === leading));
  drawViews();
}

function drawViews() {
  views.forEach((view) => view.draw());
}

// A key that comes before the slices do judges nothing.
function judge(verdict) {
  if (!current || !isShown) return;
  verdicts.set(current.name, verdict, verdicts.latest(current.name).note);
  move(verdict ? 1 : 0);
  if (folder) write();
}

function complain(error) {
  const isCancelled = !error || error.name === "AbortError";
  Object.assign(byId("alert"), { textContent: error?.message ?? "", hidden: isCancelled });
}

function write() {
  writing = writing.then(() => verdicts.saveInto(folder)).then(() => complain(null), complain).then(describe);
}

async function connect() {
  try {
    folder ??= await chooseOwnFolder();
    write();
  } catch (error) {
    complain(error);
  }
}

const download = () => verdicts.download().then(describe, complain);
const canConnect = "showDirectoryPicker" in window;
const scroll = (by) => views[leading]?.show(views[leading].number + by);
const press = (id) => () => byId(id).click();
const KEYS = {
  a: press("accept"), r: press("reject"), c: press("clear"), o: press("outlines"), f: press("fill"),
  n: press("next"), arrowright: press("next"), p: press("previous"), arrowleft: press("previous"),
  arrowup: () => scroll(1), arrowdown: () => scroll(-1), v: () => lead(leading + 1),
  "+": () => look.zoomBy(1.25), "=": () => look.zoomBy(1.25), "-": () => look.zoomBy(0.8),
  t: () => byId("note").focus(), s: () => (canConnect ? connect() : download()),
};

document.onkeydown = (event) => {
  const key = event.key?.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (["text", "search"].includes(event.target.type)) {
    if (key === "enter" || key === "escape") event.target.blur();
  } else if (Object.hasOwn(KEYS, key)) {
    event.preventDefault();
    if (!(event.repeat && "ars".includes(key))) KEYS[key](); // a held key must not accept a cohort
  }
};
const BUTTONS = {
  accept: () => judge("accept"), reject: () => judge("reject"), clear: () => judge(""),
  next: () => move(1), previous: () => move(-1), connect, download,
};
for (const [id, action] of Object.entries(BUTTONS)) {
  byId(id).onclick = () => (byId(id).blur(), action()); // or Space would press it again
}
for (const id of ["search", "flagged", "open", "wanted"]) byId(id).oninput = filter;
for (const id of ["classes", "outlines", "fill"]) byId(id).onchange = drawViews;
byId("brightness").oninput = ({ target }) => byId("views").style.setProperty("--brightness", target.value);
byId("note").oninput = ({ target }) => current && (verdicts.setNote(current.name, target.value.trim()), sumUp());
byId("note").onchange = () => folder && write();
byId("list").onscroll = drawList;
byId("connect").hidden = !canConnect;
new ResizeObserver(() => (drawViews(), drawList())).observe(byId("views"));
window.onstorage = ({ key }) => {
  const prefix = `${verdicts.prefix}case `;
  // This tab's rows are out of date, and saving them would lose verdicts.
  if (key === `${verdicts.prefix}edition` && verdicts.stored("edition") !== verdicts.edition) location.reload();
  if (key?.startsWith(prefix)) verdicts.restore(key.slice(prefix.length)), describe();
};
window.onbeforeunload = (event) => void (!verdicts.isKept && verdicts.unsaved().length && event.preventDefault());

CASES.forEach((each, number) => (each.rank = number + 1));
listed = CASES;
byId("rows").style.height = `${CASES.length * ROW_HEIGHT}px`;
const lastSeen = verdicts.stored("current");
select(CASES.find(({ name }) => name === lastSeen) ?? CASES[0]);
filter(); // a browser may have restored the boxes
