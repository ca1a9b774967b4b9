// Errors in ulp by op and dtype, with the runs side by side. `accuracy.py` does the counting.

const ACCURACY_NOTE =
  "Errors are in ulp, and the typical one is the median. A bar shows how much of its bound the " +
  "worst element used, and the rows that come nearest to it are first. A figure opens its case.";
const SERIES_PLOT = { width: 240, height: 44, margin: 4 };
const SERIES = ["worst", "typical", "bound"]; // In the order of `page_data.py`.

const shareOfBound = ({ worst, bound }) => worst && worst / bound;
const movement = ({ isWorse }) =>
  isWorse === null ? "" : `now ${isWorse ? "less" : "more"} accurate`;

function accuracyView({ q }) {
  const words = wordsOf(q);
  const textOf = (row) => `${row.name} ${row.dtype} ${movement(row)}`;
  const nearest = (row) => Math.max(...row.figures.filter(Boolean).map(shareOfBound));
  const found = data.accuracy
    .filter((row) => words.every((word) => isInNames(word, [row.op], textOf(row))))
    .sort((a, b) => Boolean(movement(b)) - Boolean(movement(a)) || nearest(b) - nearest(a));
  if (!found.length) return empty("No op or dtype matches.");

  const body = html("tbody");
  const inOrder = ranked(found, (row) => closeness(words, row.op));
  const more = pager("accuracy", body, inOrder, accuracyLine, PAGE_SIZE);
  const hasSeries = runs.some((run) => run.trend);
  return card(
    ["Accuracy ", html("small", counted(found.length, "row"))],
    ACCURACY_NOTE,
    html(
      "p.actions",
      downloadButton("Download CSV", "accuracy.csv", () => unpack("accuracy-csv")),
      hasSeries && html("span.series.keys", "Over the runs:", SERIES.map((n) => html(`i.${n}`, n))),
    ),
    html("table.bars.accuracy", heads(["op and dtype", ...runs.map(runTitle)]), body),
    more,
  );
}

function accuracyLine(row) {
  const tag = movement(row) && html(row.isWorse ? "span.tag.new" : "span.tag", movement(row));
  const cell = (figures, run) =>
    html(
      "td",
      figures ? figuresOf(figures, run) : html("span.quiet", "not measured"),
      seriesPlot(row.series[run], runs[run].trend),
    );
  const name = rowHead(row.name, " ", html("small", row.dtype), " ", tag);
  return html("tr", name, row.figures.map(cell));
}

function figuresOf(figures, run) {
  const { worst, typical, bound, worst_case: id, failing_cases: failing } = figures;
  const used = Math.min(shareOfBound(figures), 1);
  const href = linkTo({ view: "cases", run, case: id });
  const text = `worst ${brief(worst)} of ${brief(bound)} allowed`;
  return keepNumbersWhole(
    html(
      "div",
      html(
        "div.bar",
        html(worst > bound ? "span.fail" : "span.pass", { style: `flex-grow: ${used}` }),
        used < 1 && html("span.skipped", { style: `flex-grow: ${1 - used}` }),
      ),
      [html("a", { href }, text), `, typical ${brief(typical)}`],
      failing > 0 && [" ", statusLabel("fail", counted(failing, "failing case"))],
    ),
  );
}

/** Draws the figures of each run on a log scale. A run that measured none leaves no point. */
function seriesPlot(series, trend) {
  if (!series.some(Boolean)) return null;
  const { width, height, margin } = SERIES_PLOT;
  const top = Math.log1p(Math.max(...series.flatMap((errors) => errors ?? []))) || 1;
  const x = (at) => margin + (at / (series.length - 1)) * (width - 2 * margin);
  const y = (value) => height - margin - (Math.log1p(value) / top) * (height - 2 * margin);
  const measured = [...series.keys()].filter((at) => series[at]);
  const points = (field) => measured.map((at) => [x(at), y(series[at][field])]).join(" ");
  const line = (name, field) => svg(`polyline.${name}`, { points: points(field) });
  const dot = (at) => {
    const figures = SERIES.map((name, field) => `${name} ${brief(series[at][field])}`).join(", ");
    const title = svg("title", `${figures} in ${runName(trend, at)}`);
    return svg("circle", { cx: x(at), cy: y(series[at][0]), r: 2.5 }, title);
  };
  const worst = measured.map((at) => brief(series[at][0]));
  const label = `The worst error went from ${worst[0]} to ${worst.at(-1)} ulp over the runs.`;
  const attributes = { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label };
  return svg("svg.series", attributes, SERIES.map(line), measured.map(dot));
}
