// The panel that lists incidents. One with stored histograms expands to show them.

const expandedIncidents = new Set();

// Event times are shown in UTC, because the page cannot know the time zone of the data.
function formatEventTime(seconds) {
  const date = new Date(seconds * 1000);
  return Number.isNaN(date.getTime()) ? "" : `${date.toISOString().slice(0, 16).replace("T", " ")} UTC`;
}

function describeIncidentStart({ start_row: row, start_time: time }) {
  const timeText = isMissing(time) ? "" : formatEventTime(time);
  return `Began near event ${formatCount(row)}${timeText && `, ${timeText}`}.`;
}

function renderIncidentCharts(container, histograms) {
  histograms.forEach((histogram, index) => {
    renderHistograms(ensureChild(container, "chart", index), { ...histogram, key: histogram.name, state: "drifting" });
  });
}

function createIncidentEntry(incident) {
  const { state, outcome, kind, feature, row, opened_row: openedRow = row, message, histograms = [] } = incident;
  const status = createBadge(state === "open" ? "warning" : "waiting", outcome ?? state);
  const position = createElement("span", "number muted", `event ${formatCompact(openedRow)}`);
  const heading = createElement("span", "incident-heading", status, createTruncated("strong", feature ?? kind), position);
  const start = isMissing(incident.start_row) ? "" : ` ${describeIncidentStart(incident)}`;
  const text = createElement("span", "muted", (message ?? "") + start);
  if (!histograms.length) return createElement("div", "incident", heading, text);

  const [key, charts] = [`${incident.id} ${openedRow}`, createElement("div", "")];
  const summary = createElement("summary", "", heading, text, createElement("span", "incident-toggle", "Before and after"));
  const entry = createElement("details", "incident", summary, charts);
  entry.open = expandedIncidents.has(key);
  entry.ontoggle = () => {
    expandedIncidents[entry.open ? "add" : "delete"](key);
    if (entry.open && entry.isConnected) renderIncidentCharts(charts, histograms);
  };
  return entry;
}

const incidentsPanel = {
  id: "incidents",
  title: "Incidents",
  getCaption: () => "One for each change. Open ones come first, then the newest.",
  selectData: ({ drift }) => (getIncidents(drift).length ? getIncidents(drift) : "No incidents."),
  render(body, incidents) {
    const list = ensureChild(body, "scroll");
    const { scrollTop } = list;
    clearNode(list);
    list.append(...incidents.map(createIncidentEntry));
    list.scrollTop = scrollTop;
  },
};
