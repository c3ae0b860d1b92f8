// The page of one run of the two-layer network. explorer/network.py and neurons.py build its data.
// A `row` is an index into the neurons on the page, and data.neurons.indices[row] that in the run.

const HEATMAP_COLUMNS = 240;
const MAX_TICKS = 8;
const MAX_TICK_LENGTH = 9;
const { neurons, classes, colours, positions } = data;
const { checkpoints } = neurons;
const rows = range(neurons.indices.length);
const labels = classes.map(escapeLabel);
const TOTAL = classes.length; // the index of the sum over the classes
const axisEnd = data.time_axis.range[1];

const getRow = () => neurons.indices.indexOf(Number(state.neuron));
const selectRow = (row) => setState({ neuron: neurons.indices[row] });
const getWeightIndex = () => data.weights.findIndex(([name]) => name === state.weight);
const getHiddenClasses = () => new Set(state.hide.split(".").filter(Boolean).map(Number));
const getCommitments = () => neurons.commitments[getDeltaIndex()];
const getLeading = (row, frame) => neurons.leading[row * positions.length + frame];
const getNorm = (row, frame) => 10 ** neurons.log_norms[row * positions.length + frame];
const isPure = (row, frame, deltaIndex) =>
  neurons.first_pure_delta[row * positions.length + frame] <= deltaIndex;
const getClassName = (index) => classes[index] ?? "none";

function getLargestShare(row, frame) {
  const leading = Math.max(getLeading(row, frame), 0);
  return fromFixedPoint(
    neurons.shares[(row * classes.length + leading) * positions.length + frame],
  );
}

function getVisibleClasses() {
  const hidden = getHiddenClasses();
  return range(classes.length).filter((index) => !hidden.has(index));
}

function getVisibleRows(frame) {
  const hidden = getHiddenClasses();
  return rows.filter((row) => !hidden.has(getLeading(row, frame)));
}

const makeEditLines = () =>
  isOn("edits") ? data.edits.map((x) => makeVerticalLine(x, "dot", "edit")) : [];

function makeTimeTrace(y, name, color, width = 1.7) {
  const mode = positions.length > 1 ? "lines" : "markers";
  return {
    x: positions,
    y,
    name,
    mode,
    line: { color, width },
    text: data.times,
    hovertemplate: "%{y:.4f} at %{text}",
  };
}

// All neurons

function drawCurves() {
  const deltaIndex = getDeltaIndex();
  const isByCount = state.weight === "count";
  const getCurve = (index) => take(data.multiplicities, deltaIndex, getWeightIndex(), index);
  const visible = getVisibleClasses();
  const traces = visible.flatMap((index) => {
    const trace = makeTimeTrace(getCurve(index), labels[index], colours[index]);
    if (data.is_stacked)
      return {
        ...trace,
        stackgroup: "classes",
        fillcolor: colours[index],
        line: { color: colours[index], width: 0 },
      };
    if (!isByCount) return trace;
    const committed = {
      x: positions,
      y: take(data.committed, deltaIndex, index),
      mode: "lines",
      line: { width: 0 },
      hoverinfo: "skip",
    };
    return [committed, { ...trace, fill: "tonexty", fillcolor: `${colours[index]}33` }];
  });
  traces.push(makeTimeTrace(getCurve(TOTAL), "any class", FOREGROUND, 0.8));
  const xaxis = { ...data.time_axis };
  const shapes = makeEditLines();
  if (data.is_limit && isByCount) {
    const bars = [...(data.is_stacked ? [] : visible), TOTAL];
    const getX = (slot) => axisEnd * (1.04 + 0.02 * slot);
    bars.forEach((index, slot) => {
      const y = [0, 1].map((side) => take(data.bounds, deltaIndex, side, index));
      const color = colours[index] ?? FOREGROUND;
      const marker = { symbol: "line-ew", size: 6, line: { color, width: 1.5 } };
      const hovertemplate = `bounds, t → ∞: ${formatInterval(...y)}`;
      traces.push({
        x: [getX(slot), getX(slot)],
        y,
        name: labels[index] ?? "any class",
        mode: "lines+markers",
        line: { color, width: 3 },
        marker,
        hovertemplate,
      });
    });
    xaxis.range = [0, getX(bars.length)];
    const isClear = (position) => position < 0.96 * axisEnd;
    xaxis.ticktext = [...xaxis.ticktext.filter((_, index) => isClear(xaxis.tickvals[index])), "∞"];
    xaxis.tickvals = [...xaxis.tickvals.filter(isClear), getX((bars.length - 1) / 2)];
  }
  const yaxis = {
    rangemode: "tozero",
    title: { text: `ν by ${data.weights[getWeightIndex()][1]}` },
  };
  drawPlot("curves", traces, { xaxis, yaxis, shapes }, setFrameFromPoint);
  getElement("curve-hint").textContent = isByCount
    ? `A committed neuron stays pure to the end.${data.is_stacked ? "" : " The shaded part of a curve loses purity later."}`
    : "Bounds and commitment refer to ν by count.";
}

function fillClassTable() {
  const getBounds = (index) =>
    [0, 1].map((side) => take(data.bounds, getDeltaIndex(), side, index));
  const tableRows = [TOTAL, ...getVisibleClasses()].map((index) => [
    createSwatch(colours[index] ?? FOREGROUND, classes[index] ?? "any class"),
    "–",
    "–",
    state.weight === "count" ? formatInterval(...getBounds(index)) : "–",
  ]);
  fillTable(
    "class-table",
    ["class", "ν", "committed", data.is_limit ? "bounds, t → ∞" : "bounds at the end"],
    tableRows,
  );
}

/** Write the cells that depend on the cursor. That is faster than replacing the rows. */
function updateClassTable() {
  const deltaIndex = getDeltaIndex();
  const frame = getFrame();
  [TOTAL, ...getVisibleClasses()].forEach((index, rowIndex) => {
    const { cells } = getElement("class-table").tBodies[0].rows[rowIndex];
    cells[1].firstChild.data = formatNumber(
      take(data.multiplicities, deltaIndex, getWeightIndex(), index, frame),
    );
    if (state.weight !== "count") return;
    cells[2].firstChild.data = formatNumber(take(data.committed, deltaIndex, index, frame));
  });
}

/** Return the colour of a neuron of the class `index`, blended with white, as [r, g, b]. */
function blendColour(index, saturation) {
  const value = parseInt((colours[index] ?? GREY).slice(1), 16);
  return [value >> 16, (value >> 8) & 255, value & 255].map((part) =>
    Math.round(255 - saturation * (255 - part)),
  );
}

const paleColours = range(classes.length).map(
  (index) => `rgb(${blendColour(index, data.mixed_saturation)})`,
);

const MARKER_SIZE = rows.length > 300 ? 5 : 7;
const RING_SIZE = 13;
const MAX_NORM_DECADES = 3; // with ticks between the powers of ten
// Growing neurons gain many decades, which would flatten the others on a logarithmic axis.
const toNormPosition = (logNorm) => Math.asinh(Math.max(logNorm, neurons.log_norm_range[0]));
const scatterCanvas = createElement("canvas", { className: "overlay" });
getElement("scatter").after(scatterCanvas);

function makeNormTicks() {
  const [low, high] = neurons.log_norm_range;
  const mantissas = high - low > 1 ? [1, 3] : [1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8];
  const norms =
    high - low > MAX_NORM_DECADES
      ? [-16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16, 32, 64].map((exponent) => 10 ** exponent)
      : range(MAX_NORM_DECADES + 1).flatMap((decade) =>
          mantissas.map((mantissa) => mantissa * 10 ** (Math.floor(low) + decade)),
        );
  const ticks = norms
    .map((norm) => Number(norm.toPrecision(3)))
    .filter((norm) => Math.log10(norm) >= low);
  return {
    tickvals: ticks.map((norm) => toNormPosition(Math.log10(norm))),
    ticktext: ticks.map((norm) =>
      norm >= 1e4 || norm < 1e-3 ? norm.toExponential() : String(norm),
    ),
  };
}

function makeScatterTrace(traceRows) {
  const frame = getFrame();
  const deltaIndex = getDeltaIndex();
  const color = traceRows.map(
    (row) =>
      (isPure(row, frame, deltaIndex) ? colours : paleColours)[getLeading(row, frame)] ?? GREY,
  );
  return {
    meta: "painted",
    x: traceRows.map((row) => getLargestShare(row, frame)),
    y: traceRows.map((row) => toNormPosition(Math.log10(getNorm(row, frame)))),
    customdata: traceRows,
    text: traceRows.map(
      (row) =>
        `neuron ${neurons.indices[row]}<br>norm ${formatNumber(getNorm(row, frame))}<br>${labels[getLeading(row, frame)] ?? "dead"}`,
    ),
    mode: "lines",
    line: { width: 0, color: FOREGROUND, simplify: false },
    marker: { color, size: MARKER_SIZE },
    hovertemplate: "%{text}: %{x:.4f}<extra></extra>",
  };
}

/** Draw the axes, and invisible points for hovering. plotly.js's markers are too slow for the cursor. */
function drawScatter() {
  const isNew = !getElement("scatter").layout;
  const ring = { symbol: "circle-open", color: FOREGROUND, size: RING_SIZE, line: { width: 2 } };
  const traces = [
    makeScatterTrace(getVisibleRows(getFrame())),
    { ...makeScatterTrace([getRow()]), marker: ring },
  ];
  const layout = {
    xaxis: {
      range: [Math.min(1 / classes.length, 0.5) - 0.03, 1.02],
      title: { text: "largest share (dashed: 1 − δ)" },
      showgrid: false,
    },
    yaxis: {
      ...makeNormTicks(),
      range: neurons.log_norm_range.map(toNormPosition),
      title: { text: "norm" },
      gridcolor: "rgba(0,0,0,0.08)",
    },
    shapes: [makeVerticalLine(1 - Number(state.delta), "dash")],
    paper_bgcolor: "rgba(0,0,0,0)", // the canvas is behind the plot, so that it covers no label
    plot_bgcolor: "rgba(0,0,0,0)",
  };
  drawPlot("scatter", traces, layout, (point) => selectRow(point.customdata));
  if (isNew) getElement("scatter").on("plotly_afterplot", paintScatter);
}

function paintScatter() {
  const { clientWidth, clientHeight, layout } = getElement("scatter");
  const width = clientWidth - MARGIN.l - MARGIN.r;
  const height = clientHeight - MARGIN.t - MARGIN.b;
  Object.assign(scatterCanvas, {
    width: clientWidth * devicePixelRatio,
    height: clientHeight * devicePixelRatio,
  });
  const context = scatterCanvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const toFraction = (value, [low, high]) => (value - low) / (high - low);
  const traceCircle = (x, y, size) => {
    const right = toFraction(x, layout.xaxis.range);
    const up = toFraction(y, layout.yaxis.range);
    context.beginPath();
    if (Math.min(right, up) < -1e-6 || Math.max(right, up) > 1) return;
    context.arc(MARGIN.l + right * width, MARGIN.t + (1 - up) * height, size / 2, 0, 2 * Math.PI);
  };
  const { x, y, marker } = makeScatterTrace(getVisibleRows(getFrame()));
  marker.color.forEach((colour, index) => {
    traceCircle(x[index], y[index], MARKER_SIZE);
    context.fillStyle = colour;
    context.fill();
  });
  const selected = makeScatterTrace([getRow()]);
  traceCircle(selected.x[0], selected.y[0], RING_SIZE);
  context.lineWidth = 2;
  context.stroke();
}

const columnFrames = range(HEATMAP_COLUMNS).map((column) =>
  findNearest(positions, ((column + 0.5) * axisEnd) / HEATMAP_COLUMNS),
);
let heatmap = { rows: [], traces: [] };

/** Paint a line of pixels for each neuron, in the order and the colours of the static heat map. */
function paintHeatmap() {
  const deltaIndex = getDeltaIndex();
  const last = positions.length - 1;
  const pureCounts = rows.map(
    (row) => columnFrames.filter((frame) => isPure(row, frame, deltaIndex)).length,
  );
  const sorted = getVisibleRows(last).sort(
    (a, b) =>
      getLeading(a, last) - getLeading(b, last) ||
      isPure(b, last, deltaIndex) - isPure(a, last, deltaIndex) ||
      pureCounts[b] - pureCounts[a] ||
      getLargestShare(b, last) - getLargestShare(a, last),
  );
  heatmap = { rows: sorted, traces: [] };
  if (!sorted.length) return;
  const image = new ImageData(HEATMAP_COLUMNS, sorted.length);
  const fullColours = range(classes.length).map((index) => blendColour(index, 1));
  const evenShare = 1 / classes.length;
  let offset = 0;
  for (const row of sorted) {
    for (const frame of columnFrames) {
      const excess =
        Math.max(getLargestShare(row, frame) - evenShare || 0, 0) / Math.max(1 - evenShare, 0.5);
      const saturation = isPure(row, frame, deltaIndex) ? 1 : data.mixed_saturation * excess;
      for (const part of fullColours[Math.max(getLeading(row, frame), 0)])
        image.data[offset++] = 255 - saturation * (255 - part);
      image.data[offset++] = 255;
    }
  }
  const canvas = createElement("canvas", { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  const dx = axisEnd / HEATMAP_COLUMNS;
  const text = sorted.map((row) => Array(HEATMAP_COLUMNS).fill(`neuron ${neurons.indices[row]}`));
  heatmap.traces = [
    {
      type: "image",
      source: canvas.toDataURL(),
      hoverlabel: { bgcolor: "white", bordercolor: FOREGROUND, font: { color: FOREGROUND } },
      x0: dx / 2,
      dx,
      text,
      hovertemplate: "%{text}<extra></extra>",
    },
  ];
}

function drawHeatmap() {
  const y = heatmap.rows.indexOf(getRow());
  const halfHeight = Math.max(0.5, heatmap.rows.length / 100); // so that the line hides no thin row
  const outline = {
    type: "rect",
    xref: "paper",
    x0: 0,
    x1: 1,
    y0: y - halfHeight,
    y1: y + halfHeight,
    line: { color: FOREGROUND, width: 1 },
  };
  const arrow = {
    xref: "paper",
    x: 1,
    xanchor: "left",
    y,
    text: "◀",
    showarrow: false,
    borderpad: 0,
  };
  const text = `neurons, sorted${rows.length < neurons.total ? " (sample)" : ""}`;
  const layout = {
    xaxis: { ...data.time_axis, showgrid: false, constrain: "range" },
    yaxis: {
      range: [heatmap.rows.length - 0.5, -0.5],
      title: { text },
      showgrid: false,
      scaleanchor: false,
      dtick: heatmap.rows.length < 10 ? 1 : undefined,
      constrain: "range",
    },
    shapes: [...makeEditLines(), ...(y < 0 ? [] : [outline])],
    annotations: y < 0 ? [] : [arrow],
  };
  drawPlot("heatmap", heatmap.traces, layout, (point) => selectRow(heatmap.rows[point.y]));
}

// The selected neuron

function drawTrajectory() {
  const row = getRow();
  const traces = getVisibleClasses().map((index) =>
    makeTimeTrace(
      Array.from(take(neurons.shares, row, index), fromFixedPoint),
      labels[index],
      colours[index],
    ),
  );
  const norms = Array.from(take(neurons.log_norms, row), (value) => 10 ** value);
  traces.push({
    ...makeTimeTrace(norms, "norm", FOREGROUND),
    yaxis: "y2",
    hovertemplate: "%{y:.4g} at %{text}",
  });
  const logNorms = take(neurons.log_norms, row).filter(Number.isFinite);
  const decades = Math.max(...logNorms) - Math.min(...logNorms);
  const threshold = 1 - Number(state.delta);
  const shapes = makeEditLines();
  shapes.push({
    type: "line",
    xref: "paper",
    x0: 0,
    x1: 1,
    y0: threshold,
    y1: threshold,
    line: { color: GREY, width: 1, dash: "dash" },
  });
  const commitment = getCommitments().positions[row];
  if (commitment > 0) shapes.push(makeVerticalLine(commitment, "dash"));
  const layout = {
    xaxis: { ...data.time_axis, anchor: "y2" },
    yaxis: { domain: [0.36, 1], range: [-0.02, 1.02], title: { text: "share" } },
    yaxis2: {
      domain: [0, 0.28],
      ...(decades > 1
        ? { type: "log", dtick: Math.ceil(decades / 3) }
        : { type: "linear", nticks: 4 }),
      title: { text: "norm" },
      uirevision: row + 1,
    },
    shapes,
  };
  drawPlot("trajectory", traces, layout, setFrameFromPoint);
  getElement("trajectory-title").textContent = `Neuron ${state.neuron}: shares and norm`;
}

function describeNeuron() {
  const row = getRow();
  const { classes: committed, times, losses } = getCommitments();
  const facts = [
    committed[row] < 0
      ? "Not committed"
      : `Committed to ${classes[committed[row]]} from ${times[row]}`,
    `error of the last shares at most ${neurons.share_errors[row].toPrecision(2)}`,
    losses[row] && `losses of purity: ${losses[row]}`,
    neurons.states[row],
    neurons.counts && `represents ${neurons.counts[row].toLocaleString("en")}`,
  ];
  getElement("facts").textContent = `${facts.filter(Boolean).join("; ")}.`;
}

/** Return ticks at `values` with `texts`, thinned out and shortened so that they fit a small plot. */
function makeTicks(values, texts) {
  const keep = (_, index) => index % Math.ceil(values.length / MAX_TICKS) === 0;
  const shorten = (text) => shortenLabel(text, MAX_TICK_LENGTH);
  return {
    tickvals: values.filter(keep),
    ticktext: texts.filter(keep).map(shorten),
    tickfont: { size: 9 },
    showgrid: false,
  };
}

// The blocks of u, v and w form three bands of one grid, with an empty line between two blocks.
const blockSizes = [];
for (const [index, blockRow] of checkpoints?.block_entries ?? []) blockSizes[index] = blockRow + 1;
const blockGap = Math.max(...blockSizes) > 1 ? 1 : 0;
const blockStarts = blockSizes.map((_, index) =>
  blockSizes.slice(0, index).reduce((sum, size) => sum + size + blockGap, 0),
);
let drawnWeights = "";

function drawWeights() {
  const row = getRow();
  const checkpoint = checkpoints.nearest[getFrame()];
  if (drawnWeights === `${row} ${checkpoint}`) return;
  drawnWeights = `${row} ${checkpoint}`;
  const scale = take(checkpoints.scales, row, checkpoint);
  const color = colours[getLeading(row, positions.length - 1)] ?? GREY;
  const elements = range(checkpoints.elements.length);
  const size = Math.max(...blockSizes);
  const columnCount = blockStarts.at(-1) + blockSizes.at(-1);
  const makeGrid = () =>
    range(3 * (size + blockGap) - blockGap).map(() => Array(columnCount).fill(null));
  const z = makeGrid();
  const text = makeGrid();
  const layout = {
    margin: { ...MARGIN, r: 4 },
    xaxis: { domain: [0, 0.56], anchor: "y3", ...makeTicks(elements, checkpoints.elements) },
    xaxis2: {
      domain: [0.61, 1],
      anchor: "y4",
      showline: false,
      ...makeTicks(
        blockStarts.map((start, index) => start + (blockSizes[index] - 1) / 2),
        classes,
      ),
    },
    yaxis4: { anchor: "x2", autorange: "reversed", visible: false },
  };
  const traces = ["u", "v", "w"].map((name, vector) => {
    const moduli = take(checkpoints.moduli, row, checkpoint, vector);
    checkpoints.block_entries.forEach(([index, blockRow, blockColumn], entry) => {
      const y = vector * (size + blockGap) + blockRow;
      z[y][blockStarts[index] + blockColumn] = fromFixedPoint(moduli[entry]);
      text[y][blockStarts[index] + blockColumn] = `${name}, ${labels[index]}`;
    });
    const suffix = vector ? vector + 1 : "";
    const limit = 1.05 * (scale || 1);
    layout[`yaxis${suffix}`] = {
      domain: [0.7 - 0.35 * vector, 1 - 0.35 * vector],
      range: [-limit, limit],
      tickvals: [-0.7 * limit, 0, 0.7 * limit],
      tickformat: ".2~g",
      tickfont: { size: 9 },
      title: { text: name },
    };
    const y = Array.from(
      take(checkpoints.weights, row, checkpoint, vector),
      (value) => scale * fromFixedPoint(value),
    );
    return {
      type: "bar",
      name,
      x: elements,
      y,
      yaxis: `y${suffix}`,
      marker: { color },
      customdata: checkpoints.elements.map(escapeLabel),
      hovertemplate: "%{customdata}: %{y:.4g}",
    };
  });
  const colorscale = [
    [0, "#eeeeee"],
    [1, "#000000"],
  ];
  const zmax = fromFixedPoint(Math.max(1, ...take(checkpoints.moduli, row, checkpoint)));
  traces.push({
    type: "heatmap",
    z,
    text,
    xaxis: "x2",
    yaxis: "y4",
    xgap: columnCount < 40 ? 1 : 0,
    ygap: 1,
    zmin: 0,
    zmax,
    colorscale,
    showscale: false,
    hoverongaps: false,
    hovertemplate: "%{text}: %{z:.3f}<extra></extra>",
  });
  drawPlot("weights", traces, layout);
  getElement("weights-title").textContent =
    `Neuron ${state.neuron}: weights at ${checkpoints.times[checkpoint]}`;
  getElement("stored-time").textContent =
    `The nearest stored time. Right: moduli of the Fourier blocks; black is ${zmax.toFixed(2)}.`;
}

// Controls

function bindNeuronInput() {
  const input = getElement("neuron");
  const notice = getElement("neuron-notice");
  const showSelection = () => {
    input.value = state.neuron;
    notice.hidden = true;
  };
  input.max = neurons.total - 1;
  input.onchange = () => {
    const index = input.valueAsNumber;
    notice.hidden = neurons.indices.includes(index);
    if (notice.hidden) return setState({ neuron: index });
    notice.textContent =
      input.validity.valid && input.value
        ? `Neuron ${index} is not in this page's sample. Run flowsim view again with --neuron ${index}.`
        : `The index of a neuron is an integer from 0 to ${neurons.total - 1}.`;
  };
  declareState(
    "neuron",
    data.selected,
    (value) => /^\d+$/.test(value) && neurons.indices.includes(Number(value)),
  );
  addView(["neuron"], showSelection);
}

function bindClassToggles() {
  const onchange = () =>
    setState({
      hide: range(classes.length)
        .filter((index) => !inputs[index].checked)
        .join("."),
    });
  const inputs = classes.map((_, index) =>
    createElement("input", { type: "checkbox", id: `class-${index}`, onchange }),
  );
  const toggleAll = () => setState({ hide: state.hide ? "" : range(classes.length).join(".") });
  getElement("classes").append(
    createElement("button", { id: "all-classes", onclick: toggleAll }, "All or none"),
    ...inputs.map((input, index) =>
      createElement("label", {}, input, createSwatch(colours[index], classes[index])),
    ),
  );
  declareState("hide", "", (value) => /^[\d.]*$/.test(value));
  addView(["hide"], () =>
    inputs.forEach((input, index) => (input.checked = !getHiddenClasses().has(index))),
  );
}

function createNeuronTable() {
  const makeNumberColumn = (heading, getValue) => ({
    heading,
    getValue,
    format: (row) => formatNumber(getValue(row)),
  });
  const makeClassColumn = (heading, getValue) => ({
    heading,
    getValue,
    format: (row) => getClassName(getValue(row)),
  });
  const columns = [
    { heading: "neuron", getValue: (row) => neurons.indices[row] },
    neurons.counts && { heading: "represents", getValue: (row) => neurons.counts[row] },
    makeClassColumn("largest class", (row) => getLeading(row, getFrame())),
    makeNumberColumn("its share", (row) => getLargestShare(row, getFrame())),
    makeNumberColumn("norm", (row) => getNorm(row, getFrame())),
    makeClassColumn("commits to", (row) => getCommitments().classes[row]),
    {
      heading: "from",
      getValue: (row) => getCommitments().positions[row],
      format: (row) => getCommitments().times[row] || "–",
    },
    { heading: "losses of purity", getValue: (row) => getCommitments().losses[row] },
    makeNumberColumn("share error", (row) => neurons.share_errors[row]),
    neurons.states.some(Boolean) && {
      heading: "at the end",
      getValue: (row) => neurons.states[row],
    },
  ];
  const source = {
    getItems: () => getVisibleRows(getFrame()),
    isSelected: (row) => row === getRow(),
    select: selectRow,
  };
  return createSortableTable("neuron-table", columns.filter(Boolean), source);
}

bindTimeControls();
bindSelect(getElement("weight"), "weight", data.weights);
bindNeuronInput();
bindClassToggles();
if (data.edits.length) addToggle("edits", "edits");
const fillNeuronTable = createNeuronTable();
addView(["delta", "weight", "hide", "edits"], drawCurves);
addView(["delta", "weight", "hide"], fillClassTable);
addView(["frame", "delta", "weight", "hide"], updateClassTable);
addView(["delta", "hide", "neuron"], drawScatter);
addView(["frame", "delta", "hide", "neuron"], paintScatter);
addView(["frame"], deferRendering(drawScatter));
addView(["delta", "hide"], paintHeatmap);
addView(["delta", "hide", "neuron", "edits"], drawHeatmap);
addView(["delta", "hide", "neuron", "edits"], drawTrajectory);
addView(["delta", "neuron"], describeNeuron);
addView(["frame", "delta", "hide"], () => fillNeuronTable());
addView(["neuron"], () => fillNeuronTable(true));
if (checkpoints) {
  addView(["neuron"], drawWeights);
  addView(["frame"], deferRendering(drawWeights));
} else {
  getElement("weights").parentNode.hidden = true;
  getElement("save-weights").hidden = true;
  getElement("stored-time").textContent = "The run was loaded without its weights.";
}
data.figures.forEach((figure, index) => {
  const id = figure.name === "observers" ? `observer-${index}` : figure.name;
  addFigure(figure, id, "table-section", makeEditLines, ["edits"]);
});
startPage();
