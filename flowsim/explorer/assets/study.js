// The page of a study. explorer/study.py builds its data. A cell has the runs that differ only in
// the seed, and its columns are the classes and their total.

const ALL = "*"; // the value of a filter that keeps everything
const MAX_LEGEND_LENGTH = 28; // characters; hovering over a mean shows all settings
const MAX_RUN_OFFSET = 0.25;
const SYMBOLS = ["circle", "square", "triangle-up", "cross", "star", "triangle-down"];
const { axes, cells, runs } = data;
const filterKeys = axes.map(({ name }) => `where.${name}`);

const getQuantityIndex = () => data.quantities.findIndex(([name]) => name === state.weight);
const getAxis = () => axes.find(({ name }) => name === state.x);
const hasTheory = () => state.weight === "count";
// The number of weighted neurons varies with the width, within one series.
const isAlongAxis = (name) => name === state.x || (name === "sample" && state.x === "width");

function matchesFilters(settings) {
  return Object.entries(settings).every(
    ([name, value]) => isAlongAxis(name) || [ALL, value].includes(state[`where.${name}`]),
  );
}

function getVisibleColumns(cell) {
  return range(cell.columns.length).filter((column) =>
    [ALL, cell.columns[column]].includes(state.class),
  );
}

function getQuantityTitle() {
  const label = data.quantities[getQuantityIndex()][1];
  return data.is_network ? `ν by ${label}` : label;
}

const getInterval = (cell, column) =>
  take(cell.intervals, getDeltaIndex(), getQuantityIndex(), column);
const getModelInterval = (cell, column) =>
  cell.model ? take(cell.model.intervals, getDeltaIndex(), column) : [NaN, NaN, NaN];
const getFinal = (run, column) =>
  run.final ? take(run.final, getDeltaIndex(), getQuantityIndex(), column) : NaN;

/** Return the visible cells, in the order of the axis. */
function getVisibleCells() {
  const getIndex = (cell) => getAxis()?.values.indexOf(cell.settings[state.x]) ?? 0;
  return cells
    .filter((cell) => matchesFilters(cell.settings))
    .sort((a, b) => getIndex(a) - getIndex(b));
}

/** Group the visible points into series, each of one class and one value of every other setting. */
function groupSeries() {
  const series = new Map();
  const families = [];
  const free = axes.filter(({ name }) => !isAlongAxis(name) && state[`where.${name}`] === ALL);
  for (const cell of getVisibleCells()) {
    const family = free
      .map(({ name }) => `${name === "group" ? "" : `${name} `}${cell.settings[name]}`)
      .join(", ");
    if (!families.includes(family)) families.push(family);
    for (const column of getVisibleColumns(cell)) {
      const name = [cell.columns[column], family].filter(Boolean).join(", ");
      const color = cell.colours[column];
      const symbol = SYMBOLS[families.indexOf(family) % SYMBOLS.length];
      if (!series.has(name + color))
        series.set(name + color, {
          name: shortenLabel(name, MAX_LEGEND_LENGTH),
          color,
          symbol,
          points: [],
        });
      series.get(name + color).points.push({ cell, column });
    }
  }
  return [...series.values()];
}

function drawStudy() {
  const axis = getAxis() ?? { name: "", type: "category", values: ["all runs"] };
  const isCategory = axis.type === "category";
  const toPosition = (value) => (isCategory ? axis.values.indexOf(value) : Number(value));
  const getX = (cell) => toPosition(cell.settings[axis.name] ?? axis.values[0]);
  // Single runs stand right of their mean, by up to MAX_RUN_OFFSET of the mean gap between values.
  const first = toPosition(axis.values[0]);
  const last = toPosition(axis.values.at(-1));
  const shift = (x, fraction) => {
    const part = (MAX_RUN_OFFSET * fraction) / Math.max(axis.values.length - 1, 1);
    return axis.type === "log" ? x * (last / first) ** part : x + (last - first || 1) * part;
  };
  const traces = groupSeries().flatMap(({ name, color, symbol, points }, index, series) => {
    const common = { name, legendgroup: String(index), showlegend: false };
    const x = points.map(({ cell }) => getX(cell));
    const text = points.map(({ cell }) => escapeLabel(cell.label));
    const mode = isCategory ? "markers" : "lines+markers";
    const intervals = points.map(({ cell, column }) => getInterval(cell, column));
    const errors = {
      array: intervals.map(([mean, , high]) => high - mean),
      arrayminus: intervals.map(([mean, low]) => mean - low),
      thickness: 1.2,
      width: 3,
    };
    const customdata = points.map(({ cell }) => cell.runs[0]);
    const result = [
      {
        ...common,
        meta: "mean",
        showlegend: true,
        x,
        y: intervals.map(([mean]) => mean),
        text,
        customdata,
        mode,
        error_y: errors,
        line: { color, width: 1.5 },
        marker: { symbol, size: 8 },
        hovertemplate: "%{text}<br>mean %{y:.4g}",
      },
    ];
    if (hasTheory() && isOn("theory")) {
      const y = points.map(({ cell, column }) => getModelInterval(cell, column)[0]);
      result.unshift({
        ...common,
        meta: "model",
        x,
        y,
        text,
        customdata,
        mode,
        line: { color, width: 1, dash: "dash" },
        marker: { symbol: "diamond-open", size: 10 },
        hovertemplate: "%{text}<br>wide model %{y:.4g}",
      });
    }
    if (isOn("runs")) {
      const dots = points.flatMap(({ cell, column }) =>
        cell.runs.map((run) => ({
          run,
          x: shift(getX(cell), (index + 1) / series.length),
          y: getFinal(runs[run], column),
        })),
      );
      const texts = dots.map(
        ({ run }) => `seed ${runs[run].seed} (${escapeLabel(runs[run].status)})`,
      );
      result.unshift({
        ...common,
        meta: "runs",
        x: dots.map((dot) => dot.x),
        y: dots.map((dot) => dot.y),
        text: texts,
        customdata: dots.map((dot) => dot.run),
        mode: "markers",
        marker: { color: `${color}88`, symbol, size: 5 },
        hovertemplate: "%{text}: %{y:.4g}",
      });
    }
    return result;
  });
  const xaxis = {
    title: { text: axis.name },
    type: axis.type === "log" ? "log" : "linear",
    automargin: true,
  };
  if (isCategory || axis.values.length <= 8) {
    const shorten = (value) =>
      isCategory || value.length < 7 ? value : Number(Number(value).toPrecision(3)).toExponential();
    Object.assign(xaxis, {
      tickvals: axis.values.map(toPosition),
      ticktext: axis.values.map((value) => escapeLabel(shorten(value))),
    });
  }
  if (isCategory) xaxis.range = [-0.5, axis.values.length - 0.5];
  const yaxis = {
    title: { text: getQuantityTitle() },
    rangemode: "tozero",
    type: isOn("log") ? "log" : "linear",
  };
  const layout = {
    xaxis,
    yaxis,
    showlegend: data.is_network || traces.length > 2,
    legend: { tracegroupgap: 0 },
    uirevision: JSON.stringify({ ...state, run: "" }),
  };
  drawPlot("study", traces, layout, (point) => setState({ run: point.customdata }));
  getElement("study-title").textContent =
    `${getQuantityTitle()}${axis.name && ` against ${axis.name}`} (δ = ${state.delta})`;
  const hasModel =
    hasTheory() && getVisibleCells().some((cell) => cell.model?.intervals.some(Number.isFinite));
  getElement("study-hint").textContent =
    `Means with 95% intervals${hasTheory() ? ", which include each run's bounds" : ""}. Click a small point for that run's curves.` +
    (hasModel
      ? " Diamonds: the wide model."
      : hasTheory()
        ? " The wide model does not apply to these settings."
        : "");
}

function fillMeanTable() {
  const headings = ["settings", "class", "runs", "mean", "95% interval"];
  if (hasTheory())
    headings.push("wide model", "its interval", "its limit, m = ∞", "conjecture: by rank");
  const rows = getVisibleCells().flatMap((cell) =>
    getVisibleColumns(cell).map((column) => {
      const [mean, ...limits] = getInterval(cell, column);
      const row = [
        cell.label,
        createSwatch(cell.colours[column], cell.columns[column]),
        `${cell.complete_count} of ${cell.runs.length}`,
        formatNumber(mean),
        formatInterval(...limits),
      ];
      if (!hasTheory()) return row;
      const [predicted, ...predictedLimits] = getModelInterval(cell, column);
      const limit = cell.model ? take(cell.model.limits, getDeltaIndex(), column) : NaN;
      return [
        ...row,
        formatNumber(predicted),
        formatInterval(...predictedLimits),
        formatNumber(limit),
        formatNumber(cell.rank_fractions[column]),
      ];
    }),
  );
  fillTable("mean-table", headings, rows);
}

function drawRun() {
  const run = runs[state.run];
  const cell = cells[run.cell];
  const { columns, colours } = data.curve_columns ?? cell;
  // In a large study the curves are stored only for the initial δ.
  const hasAllDeltas = run.curves?.values.shape[0] > 1;
  const indices = data.is_network
    ? [hasAllDeltas ? getDeltaIndex() : 0, getQuantityIndex()]
    : [0, 0];
  const traces = (run.curves ? columns : []).map((name, column) => ({
    name: escapeLabel(name),
    x: run.curves.positions,
    y: Array.from(take(run.curves.values, ...indices, column), fromFixedPoint),
    text: run.curves.times,
    mode: run.curves.times.length > 1 ? "lines" : "markers",
    line: { color: colours[column], width: colours[column] === FOREGROUND ? 0.8 : 1.7 },
    hovertemplate: "%{y:.4f} at %{text}",
  }));
  const text = data.is_network
    ? `${getQuantityTitle()} (δ = ${hasAllDeltas ? state.delta : data.delta})`
    : "accuracy";
  drawPlot("run", traces, {
    xaxis: data.time_axis,
    yaxis: { title: { text }, rangemode: "tozero" },
    showlegend: true,
    uirevision: state.run,
  });
  getElement("run-title").textContent =
    `Curves of seed ${run.seed}${axes.length ? `, ${cell.label}` : ""}`;
  getElement("run-facts").textContent = `${run.name}: ${run.status} (${run.message}).`;
}

function fillVerdictTable() {
  const createFinding = ([verdict, evidence]) =>
    createElement("span", {}, createElement("b", {}, verdict), `: ${evidence}`);
  const rows = data.verdicts
    .filter(({ settings }) => matchesFilters(settings))
    .map(({ claim, label, measured, implied }) => [
      claim,
      label,
      createFinding(measured),
      createFinding(implied),
    ]);
  fillTable(
    "verdict-table",
    ["clause", "settings", "as measured", "at infinite width, by the wide model"],
    rows,
  );
  getElement("verdict-table").hidden = !rows.length;
  getElement("verdict-title").textContent = rows.length
    ? `Verdicts on the conjecture, for ν by count at δ = ${data.delta}`
    : "No verdicts: these runs do not meet the assumptions of the conjecture";
}

function createRunTable() {
  const getTotal = (index) => getFinal(runs[index], cells[runs[index].cell].columns.length - 1);
  const columns = [
    { heading: "run", getValue: (index) => index },
    {
      heading: "settings",
      getValue: (index) => runs[index].cell,
      format: (index) => cells[runs[index].cell].label,
    },
    {
      heading: "seed",
      getValue: (index) => Number(runs[index].seed),
      format: (index) => runs[index].seed,
    },
    { heading: "status", getValue: (index) => runs[index].status },
    {
      heading: data.is_network ? "last ν, any class" : "value",
      getValue: getTotal,
      format: (index) => formatNumber(getTotal(index)),
    },
  ];
  return createSortableTable("run-table", columns, {
    getItems: () => getVisibleCells().flatMap((cell) => cell.runs),
    isSelected: (index) => index === Number(state.run),
    select: (run) => setState({ run }),
  });
}

function bindControls() {
  const x = (axes.find(({ name }) => name === "width") ?? axes[0])?.name ?? "";
  bindSelect(
    getElement("x"),
    "x",
    axes.length ? axes.map(({ name }) => [name, name]) : [["", ""]],
    x,
  );
  getElement("x").parentNode.hidden = !axes.length;
  bindSelect(getElement("weight"), "weight", data.quantities);
  const classNames = [...new Set(cells.flatMap((cell) => cell.columns))];
  bindSelect(getElement("class"), "class", [
    [ALL, "all"],
    ...classNames.map((name) => [name, name]),
  ]);
  // The filters start at the first run's values, unless that leaves a single point on the axis.
  const firstSettings = cells[firstRun.cell].settings;
  const isInFirstSeries = ({ settings }) =>
    axes.every(
      ({ name }) => [x, "sample"].includes(name) || settings[name] === firstSettings[name],
    );
  const isFiltered = cells.filter(isInFirstSeries).length > 1;
  axes.forEach(({ name, values }, index) => {
    const select = createElement("select", { id: `where-${name}` });
    const label = createElement("label", {}, `${name} `, select);
    getElement("filters").append(label);
    const initial = isFiltered && !["variant", "sample"].includes(name) ? firstSettings[name] : ALL;
    bindSelect(
      select,
      filterKeys[index],
      [[ALL, "all"], ...values.map((value) => [value, value])],
      initial,
    );
    addView(["x"], () => (label.hidden = isAlongAxis(name)));
  });
  addToggle("runs", "single runs");
  if (data.is_network) addToggle("theory", "wide model");
  addToggle("log", "logarithmic", false);
  declareState(
    "run",
    runs.indexOf(firstRun),
    (value) => /^(0|[1-9]\d*)$/.test(value) && Number(value) < runs.length,
  );
  if (data.is_network) return;
  getElement("quantity-label").textContent = "Show";
  getElement("class").parentNode.hidden = true;
  getElement("verdict-section").hidden = true;
}

const firstRun = runs.find((run) => run.curves);
for (const cell of cells) cell.runs = [];
runs.forEach((run, index) => cells[run.cell].runs.push(index));
bindControls();
const fillRunTable = createRunTable();
const selectionKeys = ["x", "delta", "weight", "class", ...filterKeys];
addView([...selectionKeys, "runs", "theory", "log"], drawStudy);
addView(selectionKeys, fillMeanTable);
addView(selectionKeys, () => fillRunTable());
addView(["run"], () => fillRunTable(true));
addView(["run", "delta", "weight"], drawRun);
addView(["x", ...filterKeys], fillVerdictTable);
startPage();
