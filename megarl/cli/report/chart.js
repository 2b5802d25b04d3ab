// Draws one chart, as lines or stacked areas. A series is {label, colour, steps, values}.

const HEIGHT = 190;
const MARGIN = { left: 52, right: 14, top: 8, bottom: 22 };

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
  return [...(radius ? series.map(raw) : []), ...series.flatMap((each) => line(each, radius, x, y))];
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
function plot({ series, stacked, ceiling, radius }, { width, range, onHover, onPick }) {
  const ticks = valueTicks(stacked ? [0, ceiling] : series.flatMap(({ values }) => present(values)));
  const [first, last] = [range[0] - 0.5, range[1] + 0.5];
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const tenths = (value) => Math.round(value * 10) / 10;
  const x = (step) => tenths(MARGIN.left + ((step - first) / (last - first)) * (right - MARGIN.left));
  const y = (value) =>
    tenths(bottom - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (bottom - MARGIN.top));

  const allSteps = series.flatMap(({ steps }) => steps);
  const stepAt = (event) => {
    const share = (event.clientX - svg.getBoundingClientRect().left - MARGIN.left) / (right - MARGIN.left);
    return allSteps[nearest(allSteps, first + share * (last - first))];
  };
  const seriesAt = (event) => {
    const box = svg.getBoundingClientRect();
    const step = stepAt(event);
    const distances = series.map(({ steps, values }) => {
      const i = nearest(steps, step);
      const height = smoothed(values, radius)[i];
      const down = height === null ? bottom : y(height);
      return Math.hypot(box.left + x(steps[i]) - event.clientX, box.top + down - event.clientY);
    });
    return distances.indexOf(smallest(distances));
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
      pointerleave() {
        byId("tooltip").hidden = true;
        onHover(null);
      },
      click: (event) => onPick(stepAt(event), seriesAt(event)),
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
