// The page of one transformer. explorer/transformer.py builds its data.

const getFrequencies = () => data.frequencies[getDeltaIndex()];
const makeMarks = (hasLabels) =>
  data.marks.map(({ position, dash, name }) =>
    makeVerticalLine(position, dash, hasLabels ? name : ""),
  );

function drawCurves() {
  const yaxis = { rangemode: "tozero", title: { text: "fraction" } };
  const layout = { xaxis: data.time_axis, yaxis, shapes: makeMarks(false), ...makeLegend(true) };
  drawPlot("curves", getFrequencies().traces, layout, setFrameFromPoint);
}

function drawFrequencies() {
  const { counts, colours, totals, max_count: maxCount } = getFrequencies();
  const trace = {
    type: "bar",
    x: data.classes.map(escapeLabel),
    y: take(counts, getFrame()),
    marker: { color: colours },
    hovertemplate: "%{x}: %{y} neurons<extra></extra>",
  };
  const yaxis = { range: [0, 1.05 * maxCount], title: { text: "single-frequency neurons" } };
  drawPlot("frequencies", [trace], {
    xaxis: { type: "category", showgrid: false, automargin: true },
    yaxis,
  });
  getElement("frequencies-title").textContent =
    `Neurons by frequency at the cursor: ${totals[getFrame()]} of ${data.neuron_count}`;
}

bindTimeControls();
for (const figure of data.figures) {
  addFigure(figure, figure.name, "frequency-section", () => makeMarks(figure.name === "accuracy"));
}
getElement("summary").textContent = data.summary;
addView(["delta"], drawCurves);
addView(["delta", "frame"], drawFrequencies);
startPage();
