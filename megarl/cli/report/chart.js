// Draws one chart, as lines or stacked areas. A series is {label, colour, steps, values}, and may have a `band` [lows, highs].

const HEIGHT = 190;
const MARGIN = { left: 52, right: 14, top: 8, bottom: 22 };
const TIE_PIXELS = 1; // a click that is this near to two lines goes to the one on top

/** A centred moving average, which does not lag behind the curve. Null values stay null. */
function smoothed(values, radius) {
  return values.map((value, i) => {
    if (value === null) return null;
    const around = present(values.slice(Math.max(0, i - radius), i + radius + 1));
    return sum(around) / around.length;
  });
}

function tickSpacing(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= span / count || factor === 10);
}

function multiples(spacing, low, high) {
  const first = Math.ceil(low / spacing - 1e-6);
  const count = Math.floor(high / spacing + 1e-6) - first + 1;
  return Array.from({ length: count }, (_, i) => (first + i) * spacing);
}

/** Returns round axis ticks that enclose `values`. */
function valueTicks(values) {
  let [low, high] = values.length ? [smallest(values), largest(values)] : [0, 0];
  if (high - low <= Math.abs(high) * 1e-6) {
    [low, high] = high ? [low - Math.abs(low) / 2, high + Math.abs(high) / 2] : [0, 1];
  }
  const spacing = tickSpacing(high - low, 5);
  return multiples(spacing, Math.floor(low / spacing) * spacing, Math.ceil(high / spacing) * spacing);
}

/** Formats ticks in one notation for the whole axis, with enough digits to tell them apart. */
function tickLabels(ticks) {
  const size = largest(ticks.map(Math.abs));
  const rounded = ticks.map((tick) => Number(tick.toPrecision(8)));
  return rounded.map((tick) => (tick && (size < 0.002 || size >= 1e6) ? tick.toExponential() : String(tick)));
}

/** The upper edge of each layer. Stacked series have the same steps. */
function stackedEdges(series, radius) {
  let edge = [];
  return series.map(
    ({ values }) => (edge = smoothed(values, radius).map((v, i) => (v ?? 0) + (edge[i] ?? 0))),
  );
}

function layers(series, radius, x, y) {
  const edges = stackedEdges(series, radius);
  const paths = series.map(({ steps, colour }, layer) => {
    const top = steps.map(
      (step, i) => `${i ? "" : `M${x(step - 0.5)},${y(0)}`}V${y(edges[layer][i])}H${x(step + 0.5)}`,
    );
    return shape("path", { d: `${top.join("")}V${y(0)}Z`, fill: colour, class: "layer" });
  });
  return paths.reverse(); // each layer reaches down to the axis, and the lower layers cover it
}

function trace(steps, heights, x, y, attributes) {
  const parts = heights.map((height, i) => {
    if (height === null) return "";
    const point = `${x(steps[i])},${y(height)}`;
    return i && heights[i - 1] !== null ? `L${point}` : `M${point}h0`; // `h0` gives a lone point a dot
  });
  return shape("path", { d: parts.join(""), ...attributes });
}

function lines(series, radius, x, y) {
  const raw = ({ steps, values, colour }) => trace(steps, values, x, y, { stroke: colour, class: "raw" });
  return [...series.map((each) => each.band && band(each, radius, x, y)), ...(radius ? series.map(raw) : []), ...series.flatMap((each) => line(each, radius, x, y))];
}

function band({ steps, band: edges, colour }, radius, x, y) {
  const [low, high] = edges.map((edge) =>
    smoothed(edge, radius).flatMap((value, i) => (value === null ? [] : `${x(steps[i])},${y(value)}`)),
  );
  return shape("polygon", { points: [...low, ...high.reverse()].join(" "), fill: colour, class: "band" });
}

/** The distance from a point to the line that is drawn through `points`, in which null is a gap. */
function distanceToLine([px, py], points) {
  const distances = points.map((end, i) => {
    if (!end) return Infinity;
    const [[ax, ay], [bx, by]] = [points[i - 1] ?? end, end];
    const along = ((px - ax) * (bx - ax) + (py - ay) * (by - ay)) / ((bx - ax) ** 2 + (by - ay) ** 2 || 1);
    const share = Math.min(1, Math.max(0, along));
    return Math.hypot(ax + share * (bx - ax) - px, ay + share * (by - ay) - py);
  });
  return smallest(distances);
}

function line({ steps, values, colour }, radius, x, y) {
  const heights = smoothed(values, radius);
  const dots = steps.flatMap((step, i) =>
    steps.length > 30 || heights[i] === null
      ? []
      : shape("circle", { cx: x(step), cy: y(heights[i]), r: 2.5, fill: colour }),
  );
  const gaps = steps
    .filter((_, i) => values[i] === null)
    .map((step) => `M${x(step)},${HEIGHT - MARGIN.bottom}v-8`);
  return [
    trace(steps, heights, x, y, { stroke: colour, class: "line" }),
    ...dots,
    gaps.length ? shape("path", { d: gaps.join(""), class: "not-finite" }) : null,
  ];
}

function showTooltip(event, series, step) {
  const rows = series.map(({ label, colour, steps, values }) => {
    const i = nearest(steps, step);
    return element(
      "div",
      {},
      swatch(colour),
      element("span", {}, label, steps[i] !== step && element("span", { class: "quiet" }, ` at ${steps[i]}`)),
      element("b", {}, values[i] === null ? "not finite" : formatted(values[i])),
    );
  });
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(element("b", {}, `Step ${step}`), ...rows);
  tooltip.hidden = false;
  const place = (at, size, room) => `${Math.max(0, at + size + 32 > room ? at - size - 14 : at + 14)}px`;
  tooltip.style.left = place(event.clientX, tooltip.offsetWidth, innerWidth);
  tooltip.style.top = place(event.clientY, tooltip.offsetHeight, innerHeight);
}

/**
 * `range` is the first and last step on the axis. `ceiling` lets stacked charts share a scale.
 * `onHover` gets a step or null, and `onPick` a step and the number of the nearest series. The result has
 * `mark(step)`, which moves its cursor.
 */
function plot({ title, series, stacked, ceiling, radius }, { width, range, onHover, onPick }) {
  const ticks = valueTicks(stacked ? [0, ceiling] : series.flatMap((each) => present(each.band?.flat() ?? each.values)));
  const [first, last] = [range[0] - 0.5, range[1] + 0.5];
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const tenths = (value) => Math.round(value * 10) / 10;
  const x = (step) => tenths(MARGIN.left + ((step - first) / (last - first)) * (right - MARGIN.left));
  const y = (value) =>
    tenths(bottom - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (bottom - MARGIN.top));

  const allSteps = series.flatMap(({ steps }) => steps);
  const stepAt = (event, steps = allSteps) => {
    const share = (event.clientX - svg.getBoundingClientRect().left - MARGIN.left) / (right - MARGIN.left);
    return steps[nearest(steps, first + share * (last - first))];
  };
  const pick = (event) => {
    const box = svg.getBoundingClientRect();
    const distances = series.map(({ steps, values }) => {
      const points = smoothed(values, radius).map((height, i) => (height === null ? null : [x(steps[i]), y(height)]));
      return distanceToLine([event.clientX - box.left, event.clientY - box.top], points);
    });
    const top = distances.findLastIndex((distance) => distance <= smallest(distances) + TIE_PIXELS);
    onPick(stepAt(event, series[top].steps), top);
  };
  // The keyboard moves along one series at a time.
  const focus = { series: series.length - 1, index: series.at(-1).steps.length - 1 };
  const moveFocus = (across, along) => {
    const within = (index, { length }) => Math.min(length - 1, Math.max(0, index));
    const before = series[focus.series].steps[focus.index];
    focus.series = within(focus.series + across, series);
    const { steps } = series[focus.series];
    focus.index = within(nearest(steps, before) + along, steps);
    const box = svg.getBoundingClientRect();
    const place = { clientX: box.left + x(steps[focus.index]), clientY: box.top };
    showTooltip(place, stacked ? [...series].reverse() : [series[focus.series]], steps[focus.index]);
    onHover(steps[focus.index]);
  };
  const keys = {
    ArrowLeft: () => moveFocus(0, -1),
    ArrowRight: () => moveFocus(0, 1),
    ArrowUp: () => moveFocus(-1, 0),
    ArrowDown: () => moveFocus(1, 0),
    Enter: () => onPick(series[focus.series].steps[focus.index], focus.series),
  };
  const leave = () => {
    byId("tooltip").hidden = true;
    onHover(null);
  };
  const cursor = shape("line", { y1: MARGIN.top, y2: bottom, class: "cursor", visibility: "hidden" });
  const svg = shape(
    "svg",
    {
      width,
      height: HEIGHT,
      pointermove(event) {
        const step = stepAt(event);
        showTooltip(event, stacked ? [...series].reverse() : series, step);
        onHover(step);
      },
      pointerleave: leave,
      click: pick,
      tabindex: 0,
      role: "application",
      "aria-label": `${title}. The arrow keys move along the curves, and Enter opens a step.`,
      keydown(event) {
        if (!keys[event.key]) return;
        event.preventDefault();
        keys[event.key]();
      },
      keyup: (event) => event.key === "Tab" && moveFocus(0, 0),
      blur: leave,
    },
    tickLabels(ticks).flatMap((label, i) => [
      shape("line", { x1: MARGIN.left, x2: right, y1: y(ticks[i]), y2: y(ticks[i]), class: "rule" }),
      shape("text", { x: MARGIN.left - 7, y: y(ticks[i]) + 4, "text-anchor": "end" }, label),
    ]),
    multiples(Math.max(1, tickSpacing(last - first, width / 60)), range[0], range[1]).map((step) =>
      shape("text", { x: x(step), y: HEIGHT - 5, "text-anchor": "middle" }, String(step)),
    ),
    (stacked ? layers : lines)(series, radius, x, y),
    cursor,
  );
  const mark = (step) =>
    filled(
      cursor,
      step === null ? { visibility: "hidden" } : { visibility: "visible", x1: x(step), x2: x(step) },
      [],
    );
  return { svg, mark };
}
