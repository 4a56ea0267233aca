// The page: the status banner, the health checks and the panels.
//
// A panel's `selectData(data)` returns its part of `data`, null if the panel does not apply to the run, or a
// placeholder string if there is no data yet. `render` is called only when that data has changed.

const RUN_PANELS = [
  [lossPanel, incidentsPanel, challengersPanel, driftPanel, calibrationPanel, meansPanel],
  [topFeaturesPanel, curvesPanel, rocPanel, precisionPanel, metricsPanel, decisionsPanel, throughputPanel, lagPanel, joinPanel],
].flat();
const UNLABELLED_PANELS = [driftPanel, incidentsPanel, throughputPanel, lagPanel];
const PATH_PANELS = [
  [coefficientsPanel, validationPanel, selectedTermsPanel, criteriaPanel],
  [interactionMapPanel, pairsPanel, pathFeaturesPanel, pathCurvesPanel],
].flat();
const POLL_MILLISECONDS = 1000;
const PHASES = {
  finished: ["Finished", "waiting"],
  stopped: ["Stopped", "warning"],
  failed: ["Failed", "critical"],
  killed: ["Not running", "critical"],
  stalled: ["Stalled", "critical"],
};

const getElement = (id) => document.getElementById(id);
const embeddedData = JSON.parse(getElement("dashboard-data").textContent);
const renderedData = new Map();
let latestData = null;

function formatAge(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.max(Math.round(seconds / size), 0)} ${unit} ago`;
}

function showMode(text, level) {
  Object.assign(getElement("mode"), { textContent: text, className: level });
}

function showStatus({ level, status, reason }) {
  const banner = getElement("status");
  banner.className = level;
  // A screen reader announces every change to the banner.
  if (banner.textContent === status + reason) return;
  banner.replaceChildren(createElement("strong", "", status), createElement("span", "", reason));
  document.title = `${status} · tidemill`;
}

function showHeader(data) {
  const snapshotTime = data.last_snapshot;
  const timeText = embeddedData ? formatLocalTime(snapshotTime).slice(0, 16).replace("T", " ") : formatAge(data.now - snapshotTime);
  getElement("run").textContent = `${data.name} · ${data.model} model${data.label ? ` of “${data.label}”` : ""}`;
  const snapshotText = snapshotTime ? `saved ${timeText}` : "not saved yet";
  getElement("version").textContent = `version ${formatCount(data.version)} · ${snapshotText}`;
  const { phase, fraction } = data.run_state ?? {};
  const [mode, level] = data.mode === "live" ? ["Live", "good"] : (PHASES[phase] ?? ["Snapshot", "waiting"]);
  showMode(fraction && phase !== "finished" ? `${mode} · ${Math.floor(100 * fraction)}%` : mode, level);
}

function createCheckTile({ title, value, detail, level }) {
  const detailNode = Object.assign(createElement("p", "", detail), { title: detail });
  const children = [createElement("h2", "", title), createElement("strong", "", value), detailNode];
  return createElement("div", `check ${level}`, ...children);
}

function ensureCard(panel) {
  if (getElement(panel.id)) return getElement(panel.id);
  const children = [createElement("h2", "", panel.title), createElement("p", ""), createElement("div", "")];
  const node = createElement("section", "panel", ...children);
  node.id = panel.id;
  node.style.setProperty("--column-span", panel.columnSpan ?? 1);
  return getElement("panels").appendChild(node);
}

function showPanel(panel, panelData, data) {
  const [, caption, body] = ensureCard(panel).children;
  const isEmpty = typeof panelData === "string";
  const serialized = JSON.stringify(panelData);
  caption.textContent = isEmpty ? "" : panel.getCaption(data);
  if (renderedData.get(panel) === serialized) return;
  renderedData.set(panel, serialized);
  if (isEmpty || body.className === "empty") clearNode(body);
  body.className = isEmpty ? "empty" : "";
  if (isEmpty) body.append(panelData);
  else panel.render(body, panelData);
}

function showDashboard(data) {
  latestData = data;
  showHeader(data);
  showStatus(data.health);
  getElement("checks").replaceChildren(...data.health.checks.map(createCheckTile));
  const panels = data.components ? COMPONENT_PANELS : data.path ? PATH_PANELS : data.supervised ? RUN_PANELS : UNLABELLED_PANELS;
  const selections = panels.map((panel) => [panel, panel.selectData(data)]);
  // Lay out every card first, so that charts render at their final width.
  for (const [panel, panelData] of selections) ensureCard(panel).hidden = !panelData;
  for (const [panel, panelData] of selections) if (panelData) showPanel(panel, panelData, data);
}

async function fetchData(shouldWait) {
  try {
    // The page URL may contain credentials, which fetch rejects.
    const url = new URL(shouldWait ? "view.json?wait" : "view.json", location.origin + location.pathname);
    return { data: await (await fetch(url, { signal: AbortSignal.timeout(10_000) })).json() };
  } catch {
    return null;
  }
}

async function pollData(shouldWait = false) {
  const response = await fetchData(shouldWait);
  // The server paces the requests of a live page. Polling continues after a run finishes, as it may be restarted.
  const isLive = response?.data?.mode === "live";
  setTimeout(pollData, isLive ? 0 : POLL_MILLISECONDS, isLive);
  const isDisconnected = !response && latestData?.mode !== "finished";
  document.body.classList.toggle("stale", isDisconnected);
  if (response?.data) showDashboard(response.data);
  if (isDisconnected) {
    showMode("Offline", "critical");
    showStatus({ level: "critical", status: "No response", reason: "The run has ended, or cannot be reached." });
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  renderedData.clear();
  if (latestData) showDashboard(latestData);
});

if (embeddedData) showDashboard(embeddedData);
else pollData();
