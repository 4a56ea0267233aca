// Panels for throughput, consumer lag and the label join.

// Plotly does not convert time zones, so format `seconds` in the browser's.
function formatLocalTime(seconds) {
  const offset = new Date(seconds * 1000).getTimezoneOffset() * 60;
  return new Date((seconds - offset) * 1000).toISOString().slice(0, -1);
}

function createTimeSeriesPanel({ id, title, caption, colourName, getValue }) {
  return {
    id,
    title,
    getCaption: () => caption,
    selectData({ throughput_history: history }) {
      const values = history.map(getValue);
      return values.every(isMissing) ? null : { times: history.map((sample) => formatLocalTime(sample.time)), values };
    },
    render(body, { times, values }) {
      const x = { nticks: 5, tickformat: "%H:%M:%S", hoverformat: "%H:%M:%S", showgrid: false };
      renderChart(ensureChild(body, "chart"), [createAreaTrace("", times, values, colourName)], { x, y: { rangemode: "tozero" } });
    },
  };
}

const throughputPanel = createTimeSeriesPanel({
  id: "throughput",
  title: "Throughput",
  caption: "Events read per second.",
  colourName: "model",
  getValue: (sample) => sample.events / sample.seconds,
});

const lagPanel = createTimeSeriesPanel({
  id: "lag",
  title: "Lag",
  caption: "Unread events in the source.",
  colourName: "secondary",
  getValue: (sample) => sample.lag,
});

const joinPanel = {
  id: "join",
  title: "Label join",
  getCaption: ({ join, summary: { expected } }) =>
    (join.holding ? "Label outage: windows are held open." : "Windows close on time.") +
    (expected ? ` The log loss estimated from scores alone is ${formatMetric(expected.log_loss)}.` : ""),
  selectData: (data) => data.join,
  render(body, join) {
    const unlearned = Object.keys(join).filter((key) => key.startsWith("unlearned_"));
    const rows = [
      ["Events pending", join.pending],
      ["Events with a label", join.observed],
      ["Events with the default label", join.defaulted],
      ["Events withdrawn or not learned", unlearned.reduce((sum, key) => sum + join[key], join.withdrawn)],
      ["Of those, with an outlying time", join.unlearned_untimely],
      ["Labels before their event", join.labels_early],
      ["Labels after the window", join.labels_late],
      ["Duplicate labels", join.labels_duplicate],
      ["Orphan labels", join.labels_orphan],
    ];
    const cells = rows.map(([name, value]) =>
      createElement("div", "", createElement("strong", "", formatCount(value)), createElement("p", "", name)),
    );
    ensureChild(body, "counts").replaceChildren(...cells);
  },
};
