// What all pages share: the data, the state in the address, controls, tables and plots.
// Text from the data enters the document only as text nodes, and plots only through escapeLabel.

const FOREGROUND = "#222222";
const GREY = "#999999";
const MARGIN = { l: 56, r: 14, t: 8, b: 42 }; // fixed, so that the cursor's pixel follows from them
const FIXED_POINT_SCALE = 32767;
const ROWS_PER_PAGE = 10;
const PLAY_INTERVAL_MS = 80;
const RENDER_DELAY_MS = 150;
const ADDRESS_DELAY_MS = 150; // browsers limit the rate of changes to the address
const ARRAY_TYPES = {
  uint8: Uint8Array,
  int16: Int16Array,
  int32: Int32Array,
  float32: Float32Array,
  float64: Float64Array,
};

const getElement = (id) => document.getElementById(id);
const range = (count) => Array.from({ length: count }, (_, index) => index);

// Data

function inflateElement(id) {
  const text = atob(getElement(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}

async function readData() {
  const buffer = await inflateElement("arrays").arrayBuffer();
  return JSON.parse(await inflateElement("metadata").text(), (key, value) => {
    if (!value?.dtype) return value;
    const length = value.shape.reduce((a, b) => a * b, 1);
    const array = new ARRAY_TYPES[value.dtype](buffer, value.offset, length);
    return Object.assign(array, { shape: value.shape });
  });
}

/** Return array[indices] as numpy would: a number, or a flat view of the remaining axes. */
function take(array, ...indices) {
  let size = array.length;
  let start = 0;
  indices.forEach((index, axis) => (start += index * (size /= array.shape[axis])));
  return indices.length === array.shape.length ? array[start] : array.subarray(start, start + size);
}

const fromFixedPoint = (value) => (value < -FIXED_POINT_SCALE ? NaN : value / FIXED_POINT_SCALE);
const escapeLabel = (text) =>
  text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

const shortenLabel = (text, length) =>
  escapeLabel(text.length > length ? `${text.slice(0, length - 1)}…` : text);

function formatNumber(value) {
  if (!Number.isFinite(value)) return value === Infinity ? "∞" : "–";
  const magnitude = Math.abs(value);
  if (magnitude >= 1e6 || (magnitude > 0 && magnitude < 1e-3)) return value.toExponential(2);
  return value.toFixed(magnitude >= 1000 ? 0 : magnitude >= 10 ? 2 : 4);
}

const formatInterval = (low, high) =>
  Number.isNaN(low) ? "–" : `${formatNumber(low)} to ${formatNumber(high)}`;

function findNearest(values, target) {
  const distances = Array.from(values, (value) => Math.abs(value - target));
  return distances.lastIndexOf(Math.min(...distances));
}

const data = await readData();

// State. Its values are strings, as in the address.

const state = {};
const stateKeys = new Map();
const views = [];
let addressTimer;

/** Declare the state `key`, with its `initial` value and a test for the values in an address. */
function declareState(key, initial, isValid) {
  stateKeys.set(key, { initial: String(initial), isValid });
}

/** Call `render` at the start, and whenever the state of one of `keys` changes. */
function addView(keys, render) {
  views.push({ keys, render });
}

function setState(changes) {
  const changed = Object.keys(changes).filter((key) => state[key] !== String(changes[key]));
  for (const key of changed) state[key] = String(changes[key]);
  for (const { keys, render } of views) if (keys.some((key) => changed.includes(key))) render();
  clearTimeout(addressTimer);
  addressTimer = setTimeout(writeAddress, ADDRESS_DELAY_MS);
}

function writeAddress() {
  if (location.protocol === "about:") return; // a notebook's frame has no address
  const entries = Object.entries(state).filter(
    ([key, value]) => value !== stateKeys.get(key).initial,
  );
  history.replaceState(null, "", `#${new URLSearchParams(entries)}`);
}

function readAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const entries = [...stateKeys].map(([key, { initial, isValid }]) => {
    const value = parameters.get(key);
    return [key, value !== null && isValid(value) ? value : initial];
  });
  setState(Object.fromEntries(entries));
}

function startPage() {
  getElement("status").textContent = data.status;
  getElement("notes").textContent = data.notes.join(" ");
  fillTable("settings", ["setting", "value", "meaning"], data.settings);
  readAddress();
  addEventListener("hashchange", readAddress);
  document.body.ariaBusy = "false";
}

// Controls and tables

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createSwatch(colour, text) {
  const swatch = createElement("span", { className: "swatch", style: `background: ${colour}` });
  return createElement("span", {}, swatch, text);
}

/** Bind `select` to the state `key`. Each of `options` is a value and its label. */
function bindSelect(select, key, options, initial = options[0][0]) {
  select.append(...options.map(([value, label]) => new Option(label, value)));
  select.onchange = () => setState({ [key]: select.value });
  declareState(key, initial, (value) => options.some((option) => String(option[0]) === value));
  addView([key], () => (select.value = state[key]));
}

function addToggle(key, label, initial = true) {
  const onchange = () => setState({ [key]: Number(input.checked) });
  const input = createElement("input", { type: "checkbox", id: `toggle-${key}`, onchange });
  getElement("toggles").append(createElement("label", {}, input, label));
  declareState(key, Number(initial), (value) => value === "0" || value === "1");
  addView([key], () => (input.checked = isOn(key)));
}

const isOn = (key) => state[key] === "1";
const getDeltaIndex = () => data.deltas.indexOf(Number(state.delta));
bindSelect(
  getElement("delta"),
  "delta",
  data.deltas.map((delta) => [delta, delta]),
  data.delta,
);

function createRow(cells, tag = "td") {
  return createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
}

function fillTable(id, headings, rows) {
  getElement(id).replaceChildren(
    createElement("thead", {}, createRow(headings, "th")),
    createElement("tbody", {}, ...rows.map((cells) => createRow(cells))),
  );
}

/**
 * Make the table `id` sortable and paged, and return the function that fills it.
 * Each of `columns` has a heading, getValue(item) to sort by, and optionally format(item).
 * `source` has getItems(), isSelected(item) and select(item).
 */
function createSortableTable(id, columns, source) {
  let sortIndex = 0;
  let direction = 1;
  let pageIndex = 0;
  const sortBy = (index) => {
    direction = index === sortIndex ? -direction : 1;
    sortIndex = index;
    pageIndex = 0;
    render();
  };
  const createHeading = ({ heading }, index) =>
    createElement("button", { onclick: () => sortBy(index) }, heading);
  fillTable(id, columns.map(createHeading), []);
  const table = getElement(id);

  function createItemRow(item) {
    const [first, ...others] = columns.map(({ getValue, format }) => (format ?? getValue)(item));
    const row = createRow([createElement("button", {}, first), ...others]);
    row.onclick = () => source.select(item);
    row.ariaCurrent = String(source.isSelected(item));
    return row;
  }

  function render(revealSelection = false) {
    const entries = source
      .getItems()
      .map((item) => ({ item, value: columns[sortIndex].getValue(item) }));
    entries.sort(
      ({ value: a }, { value: b }) =>
        Number.isNaN(a) - Number.isNaN(b) || direction * ((a > b) - (a < b)),
    );
    const items = entries.map(({ item }) => item);
    const selectedIndex = revealSelection ? items.findIndex(source.isSelected) : -1;
    if (selectedIndex >= 0) pageIndex = Math.floor(selectedIndex / ROWS_PER_PAGE);
    pageIndex = Math.max(0, Math.min(pageIndex, Math.ceil(items.length / ROWS_PER_PAGE) - 1));
    const start = pageIndex * ROWS_PER_PAGE;
    const end = Math.min(start + ROWS_PER_PAGE, items.length);
    const body = table.tBodies[0];
    const focusedRow = [...body.rows].findIndex((row) => row.contains(document.activeElement));
    body.replaceChildren(...items.slice(start, end).map(createItemRow));
    body.rows[focusedRow]?.querySelector("button").focus({ preventScroll: true });
    [...table.tHead.rows[0].cells].forEach((cell, index) => {
      cell.ariaSort = index !== sortIndex ? null : direction > 0 ? "ascending" : "descending";
    });
    getElement("rows").textContent = `${Math.min(start + 1, end)} to ${end} of ${items.length}`;
  }

  getElement("previous").onclick = () => (pageIndex--, render());
  getElement("next").onclick = () => (pageIndex++, render());
  return render;
}

// Plots

const PLOT_OPTIONS = {
  displayModeBar: false,
  responsive: true,
  showTips: false,
  typesetMath: false,
};
const AXIS_STYLE = {
  gridcolor: "#e8e8e8",
  linecolor: GREY,
  zeroline: false,
  exponentformat: "power",
  minorloglabels: "complete",
};

function createPanel(section) {
  const { plot: id, title, cursor } = section.dataset;
  const save = createElement(
    "button",
    { id: `save-${id}`, ariaLabel: `Save as PNG: ${title}` },
    "Save",
  );
  save.onclick = () => saveImage(id);
  const plot = createElement("div", { id, className: "plot", role: "img", ariaLabel: title });
  const frame = createElement("div", { className: "frame" }, plot);
  if (cursor !== undefined) frame.append(createElement("div", { className: "cursor" }));
  section.prepend(
    createElement("header", {}, createElement("h2", { id: `${id}-title` }, title), save),
    frame,
  );
}
document.querySelectorAll("[data-plot]").forEach(createPanel);

/** Draw `traces` in the plot `id`. `onClick` gets the point that was clicked. */
function drawPlot(id, traces, layout, onClick) {
  const plot = getElement(id);
  const isNew = !plot.layout;
  const font = { family: "system-ui, sans-serif", size: 11, color: FOREGROUND };
  const defaults = {
    font,
    margin: { ...MARGIN },
    showlegend: false,
    hovermode: "closest",
    uirevision: id,
  };
  layout = { ...defaults, hoverlabel: { namelength: -1 }, ...layout };
  for (const key of Object.keys(layout).filter((name) => /^[xy]axis/.test(name))) {
    layout[key] = { ...AXIS_STYLE, ...structuredClone(layout[key]) }; // a zoom changes it in place
  }
  Plotly.react(plot, traces, layout, PLOT_OPTIONS);
  if (isNew && onClick) plot.on("plotly_click", ({ points }) => onClick(points[0]));
  if (isNew) plot.on("plotly_afterplot", () => moveCursor(plot));
  moveCursor(plot);
}

function saveImage(id) {
  const plot = getElement(id);
  const layout = { ...structuredClone(plot.layout), paper_bgcolor: "white" };
  const lines = [data.title, getElement(`${id}-title`).textContent];
  if (data.times) lines[1] += `; δ = ${state.delta}, cursor at ${data.times[getFrame()]}`;
  if (getCursor(plot))
    layout.shapes = [...(layout.shapes ?? []), makeVerticalLine(data.positions[getFrame()])];
  layout.title = {
    text: lines.map(escapeLabel).join("<br>"),
    font: { size: 12 },
    x: 0.01,
    y: 1,
    yanchor: "top",
    pad: { t: 18 },
  };
  layout.margin.t += layout.showlegend ? 75 : 45;
  const options = { format: "png", filename: `flowsim-${id}`, width: 760, height: 480, scale: 2 };
  // On the screen, a canvas shows the markers of such a trace.
  const traces = plot.data.map((trace) =>
    trace.meta === "painted" ? { ...trace, mode: "markers" } : trace,
  );
  Plotly.downloadImage({ data: traces, layout, config: PLOT_OPTIONS }, options);
}

function makeVerticalLine(x, dash = "solid", text = "") {
  const label = {
    text,
    textposition: "middle",
    yanchor: "bottom",
    font: { size: 10 },
  };
  return {
    type: "line",
    x0: x,
    x1: x,
    y0: 0,
    y1: 1,
    yref: "paper",
    line: { color: FOREGROUND, width: 1, dash },
    label,
  };
}

// The time cursor of a run. It is an element above each plot, so moving it redraws nothing.

const getFrame = () => data.frames.indexOf(Number(state.frame));
const setFrame = (index) => setState({ frame: data.frames[index] });
const setFrameFromPoint = (point) => setFrame(findNearest(data.positions, point.x));

let playTimer = null;

/** Return a function that calls the slow `render` once the cursor rests, or at intervals in play. */
function deferRendering(render) {
  let timer = null;
  return () => {
    if (timer && playTimer) return;
    clearTimeout(timer);
    timer = setTimeout(() => {
      timer = null;
      render();
    }, RENDER_DELAY_MS);
  };
}

const getCursor = (plot) => plot.parentNode.querySelector(".cursor");

function moveCursor(plot) {
  const cursor = getCursor(plot);
  if (!cursor || !plot.layout) return;
  const [low, high] = plot.layout.xaxis.range;
  const fraction = (data.positions[getFrame()] - low) / (high - low);
  const { l, r, t, b } = plot.layout.margin;
  cursor.hidden = !(fraction > -1e-9 && fraction < 1 + 1e-9);
  cursor.style.inset = `${t}px auto ${b}px calc(${l}px + ${fraction} * (100% - ${l + r}px))`;
}

function bindTimeControls() {
  const slider = getElement("frame");
  const button = getElement("play");
  const lastFrame = data.frames.length - 1;
  const pause = () => {
    clearInterval(playTimer);
    playTimer = null;
    button.textContent = "Play";
  };
  button.onclick = () => {
    if (playTimer) return pause();
    if (getFrame() === lastFrame) setFrame(0);
    playTimer = setInterval(
      () => (getFrame() < lastFrame ? setFrame(getFrame() + 1) : pause()),
      PLAY_INTERVAL_MS,
    );
    button.textContent = "Pause";
  };
  slider.max = lastFrame;
  slider.oninput = () => setFrame(slider.valueAsNumber);
  declareState("frame", data.frames[lastFrame], (value) => data.frames.includes(Number(value)));
  addView(["frame"], () => {
    slider.value = getFrame();
    slider.ariaValueText = data.times[getFrame()];
    getElement("time").textContent = data.times[getFrame()];
    getElement("fit").textContent = data.fits[getFrame()];
    document.querySelectorAll(".plot").forEach(moveCursor);
  });
}

/** Add before `nextSection` a panel and a checkbox for `figure`, of explorer/figures.py. */
function addFigure(figure, id, nextSection, getShapes, keys = []) {
  const section = createElement("section", {});
  Object.assign(section.dataset, { plot: id, title: figure.title, cursor: "" });
  getElement(nextSection).before(section);
  createPanel(section);
  if (!stateKeys.has(figure.name)) addToggle(figure.name, figure.name, figure.is_shown);
  const traces = figure.traces.map((trace) => ({
    ...trace,
    hovertemplate: `%{${trace.customdata ? "customdata" : "y"}:.4g}`,
  }));
  addView([figure.name, ...keys], () => {
    section.hidden = !isOn(figure.name);
    if (section.hidden) return;
    const layout = {
      xaxis: data.time_axis,
      yaxis: figure.y_axis,
      shapes: getShapes(),
      ...makeLegend(traces.length > 1),
    };
    drawPlot(id, traces, layout, setFrameFromPoint);
  });
}

/** Return the layout for a legend right of the plot, in a margin of fixed width. */
function makeLegend(isShown) {
  const margin = { ...MARGIN, r: isShown ? 125 : MARGIN.r, autoexpand: false };
  return {
    showlegend: isShown,
    legend: { x: 1, xanchor: "left", font: { size: 10 }, tracegroupgap: 0 },
    margin,
  };
}
