// Pictures of a failure's elements. The table beside each holds the same numbers.

const HISTOGRAM_OPS = new Set(["bincount", "histc"]);
const FLOAT_FORMATS = {
  // Bits of the fraction, and the exponent of the least normal number.
  float16: [10, -14],
  bfloat16: [7, -126],
  float32: [23, -126],
  float64: [52, -1022],
  complex32: [10, -14],
  complex64: [23, -126],
  complex128: [52, -1022],
  float8_e4m3fn: [3, -6],
  float8_e4m3fnuz: [3, -7],
  float8_e5m2: [2, -14],
  float8_e5m2fnuz: [2, -15],
};
const PLOT = { left: 52, right: 416, top: 20, bottom: 150, width: 420, height: 172 };

const brief = (value) =>
  Math.abs(value) >= 1e5 ? value.toExponential(1) : number(Number(value.toPrecision(3)));

function chartOf(op, { dtype, elements }) {
  const points = elements.map(([position, actual, low, high, wrong]) => {
    return { position, actual: Number(actual), low: Number(low), high: Number(high), wrong };
  });
  const isFinite = ({ actual, low, high }) => [actual, low, high].every(Number.isFinite);
  const drawable = points.filter(isFinite);
  if (!drawable.some((point) => point.wrong)) return null;
  const isHistogram = HISTOGRAM_OPS.has(op);
  const hasUlp = Object.hasOwn(FLOAT_FORMATS, dtype);
  // Counts are whole, and an error in them says nothing about rounding.
  const areCounts = isHistogram && drawable.every((point) => Number.isInteger(point.high));
  return [
    isHistogram && drawable.length > 1 && histogram(drawable),
    hasUlp && !areCounts && ulpChart(drawable, FLOAT_FORMATS[dtype]),
  ];
}

function histogram(points) {
  const values = points.flatMap(({ actual, high }) => [actual, high]);
  const [least, most] = [Math.min(0, ...values), Math.max(0, ...values)];
  return plot({
    title: "Expected and actual bins",
    keys: ["expected", "actual"],
    ticks: [...new Set([least, 0, most])],
    scale: (value) => value,
    points: points.map((point) => ({ ...point, outline: point.high, solid: point.actual })),
  });
}

/** Distances from the middle of the allowed range, in units in the last place. */
function ulpChart(points, [fractionBits, leastExponent]) {
  const errors = points.map((point) => {
    const middle = point.low / 2 + point.high / 2;
    const exponent = Math.max(Math.floor(Math.log2(Math.abs(middle))), leastExponent);
    const inUlp = (value) =>
      Math.min(Math.abs(value - middle) / 2 ** (exponent - fractionBits), 1e300);
    return { ...point, outline: inUlp(point.high), solid: inUlp(point.actual) };
  });
  const most = Math.max(...errors.flatMap(({ outline, solid }) => [outline, solid]));
  const misses = errors.filter(({ wrong, solid }) => wrong && solid);
  if (!misses.length) return null; // Only a zero's sign.
  // Each element has a bound of its own, and a right one near zero may have a vast one.
  const worst = misses.reduce((one, other) => (other.solid > one.solid ? other : one));
  const finding = `${brief(worst.solid)} ulp, where ${brief(worst.outline)} is allowed`;
  if (errors.length === 1) return html("p.chart", html("b", `Off by ${finding}`));
  return plot({
    title: `Off by up to ${finding} (log scale)`,
    keys: ["allowed", "error"],
    ticks: [0, most],
    scale: Math.log1p,
    points: errors,
  });
}

/** For each point, a solid bar inside an outlined one. */
function plot({ title, keys, ticks, scale, points }) {
  const { left, right, top, bottom, width, height } = PLOT;
  const [least, most] = [scale(ticks[0]), scale(ticks.at(-1))];
  const y = (value) => bottom - ((scale(value) - least) / (most - least || 1)) * (bottom - top);
  const step = (right - left) / points.length;
  const slot = Math.min(step, 56);
  const bar = (classes, middle, share, value) =>
    svg(`rect.${classes}`, {
      x: middle - (slot * share) / 2,
      y: Math.min(y(0), y(value)),
      width: slot * share,
      height: Math.max(Math.abs(y(value) - y(0)), 1),
    });
  const label = (point) => point.position.join(",");
  const every = Math.ceil((Math.max(...points.map((point) => label(point).length)) * 7 + 4) / step);

  const grid = ticks.map((tick) => [
    svg("line", { x1: left, x2: right, y1: y(tick), y2: y(tick) }),
    svg("text.tick", { x: left - 6, y: y(tick) + 4 }, brief(tick)),
  ]);
  const bars = points.map((point, at) => {
    const middle = left + step * (at + 0.5);
    const peak = y(Math.max(0, point.solid, point.outline));
    return [
      bar("outline", middle, 0.82, point.outline),
      bar(point.wrong ? "solid.wrong" : "solid", middle, 0.44, point.solid),
      point.wrong && svg("text.wrong", { x: middle, y: peak - 5 }, "✕"),
      at % every === 0 && svg("text", { x: middle, y: height - 6 }, label(point)),
    ];
  });
  const legend = [html("span.outline", keys[0]), html("span.solid", keys[1]), "✕ wrong"];
  return html(
    "figure.chart",
    html("figcaption", title),
    svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title }, grid, bars),
    html("p.keys", legend),
  );
}
