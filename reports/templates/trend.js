// One device over time: three charts, the run in which each failure began, and a table of runs.
// `trend.py` does the counting.

const TREND_PLOT = { left: 58, right: 352, top: 12, bottom: 120, width: 360, height: 144 };
const MOST_LARGE_DOTS = 30;

for (const { trend } of runs) {
  if (!trend) continue;
  trend.episodes = trend.episodes.map(([id, onset, ended]) => {
    return { id, onset: trend.onsets[onset], ended };
  });
  const open = trend.episodes.filter(({ ended }) => ended === null);
  trend.onsetById = new Map(open.map(({ id, onset }) => [id, onset]));
}

/** As in "run 7 (2026-03-02 01:00, nightly-412)". */
function runName({ points }, at) {
  const about = [points[at].started, points[at].build].filter(Boolean).join(", ");
  return `run ${at + 1}${about && ` (${about})`}`;
}

function changesAt(trend, { began, lastGood, changed }) {
  if (began === 0) return "It may have begun before these runs.";
  const before =
    lastGood === null ? "No earlier run judged it." : `Last good in ${runName(trend, lastGood)}.`;
  return `${before} ${changed.length ? `Changed: ${changed.join("; ")}.` : "No version changed."}`;
}

/** When a case's failure began, if it fails in this run and the run has a trend. */
function beginningOf(row, run) {
  const { trend } = runs[run];
  const onset = trend?.onsetById.get(row.id);
  return onset && `In ${runName(trend, onset.began)}. ${changesAt(trend, onset)}`;
}

function trendView(selected, state) {
  const { trend } = runs[state.run];
  if (!trend) return empty(`This report has no series of runs of ${runTitle(runs[state.run])}.`);
  const failing = selected.filter((row) => row.outcomes[state.run].isFailure);
  return [
    trendCharts(trend, runs[state.run]),
    onsetList(trend, failing, state.run),
    runTable(trend),
    earlierFailures(trend, selected, failing, activeFilters(state).length > 0),
  ];
}

function trendCharts(trend, run) {
  const latest = trend.points.at(-1);
  const count = (title, tone, field) =>
    lineChart(trend, title, tone, field, number, number(latest[field]));
  const percent = (score) => `${Math.floor(score * 1000) / 10}%`;
  return card(
    `${counted(trend.points.length, "run")} of ${runTitle(run)}`,
    "A dashed line marks a change of version or setting. " +
      "A hollow dot is a partial or incomplete run.",
    html(
      "div.trends",
      lineChart(trend, "Score", "pass", "score", percent, latest.scoreText),
      count("Failures", "fail", "failures"),
      count("Cases with a fallback", "fallback", "fallbacks"),
    ),
  );
}

function lineChart(trend, title, tone, field, format, latest) {
  const { left, right, top, bottom, width, height } = TREND_PLOT;
  const { points } = trend;
  const drawn = points
    .map((point, at) => ({ at, value: point[field], isWhole: point.isWhole }))
    .filter(({ value }) => value !== null);
  const values = drawn.map(({ value }) => value);
  // A score moves by fractions of a percent, which an axis from zero would hide.
  const least = field === "score" && values.length ? Math.min(...values) : 0;
  const most = Math.max(least, ...values);
  const x = (at) => left + (at / (points.length - 1)) * (right - left);
  const y = (value) => bottom - ((value - least) / (most - least || 1)) * (bottom - top);

  const tick = (value) => [
    svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    svg("text.tick", { x: left - 8, y: y(value) + 4 }, format(value)),
  ];
  const change = ({ changed }, at) =>
    changed.length > 0 && svg("line.changed", { x1: x(at), x2: x(at), y1: top, y2: bottom });
  const dot = ({ at, value, isWhole }) =>
    svg(
      isWhole ? "circle" : "circle.partial",
      { cx: x(at), cy: y(value), r: isWhole && points.length > MOST_LARGE_DOTS ? 1 : 3 },
      svg("title", `${format(value)} in ${runName(trend, at)}`),
    );
  // Only whole runs are joined, or a run that stopped early would look like an improvement.
  const line = drawn.filter(({ isWhole }) => isWhole).map(({ at, value }) => [x(at), y(value)]);
  const day = (at) => points[at].started.slice(0, 10) || `run ${at + 1}`;
  const label = `${title} in each run. The table of runs has the numbers.`;
  return html(
    `figure.chart.${tone}`,
    html("figcaption", title, " ", html("b", latest)),
    svg(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label },
      values.length > 0 && [...new Set([least, most])].map(tick),
      points.map(change),
      svg("polyline", { points: line.join(" ") }),
      drawn.map(dot),
      svg("text.first", { x: left, y: height - 4 }, day(0)),
      svg("text.tick", { x: right, y: height - 4 }, day(points.length - 1)),
    ),
  );
}

/** The latest run's failures, by the run in which they began. The newest come first. */
function onsetList(trend, failing, run) {
  const groups = new Map();
  for (const row of failing) {
    const onset = trend.onsetById.get(row.id);
    if (!groups.has(onset)) groups.set(onset, []);
    groups.get(onset).push(row);
  }
  const render = ([onset, members]) => {
    const key = `onset ${onset.began} ${onset.lastGood}`;
    const name = (row) => culpritName(row.outcomes[run], run) ?? row.place.op;
    const summary = [
      html(
        "span.name",
        html("b", onset.began ? "Began in " : "Already in ", runName(trend, onset.began)),
        html("small", changesAt(trend, onset)),
        html("small", some([...new Set(members.map(name))].sort(), 12)),
      ),
      html("span.tag", counted(members.length, "case")),
    ];
    const body = () => paged(key, members, (row) => caseLine(row, run, false), 10);
    return disclosure(key, "cause.onset.card", summary, body);
  };
  const newestFirst = [...groups].sort(([a], [b]) => b.began - a.began);
  const size = `${counted(failing.length, "case")} in the latest run`;
  const title = html("h2", "When each failure began", " ", html("small", size));
  return html("section.causes", title, paged("onsets", newestFirst, render, 10));
}

function runTable(trend) {
  const titles = ["Run", "Gate", "Score", "Failures", "Began", "Ended", "Fallback", "Changed"];
  const line = (at) => {
    const point = trend.points[at];
    const cells = [
      gateLabel(point),
      point.scoreText,
      number(point.failures),
      at > 0 && number(point.began),
      at > 0 && number(point.ended),
      [
        number(point.fallbacks),
        point.newFallbacks.length > 0 && html("small", `new: ${some(point.newFallbacks, 5)}`),
      ],
      point.changed.map((change) => html("div", change)),
    ];
    const name = rowHead(`${at + 1}. ${point.started}`, html("small", point.build));
    return html("tr", name, labelledCells(cells, titles.slice(1)));
  };
  const body = html("tbody");
  const more = pager("runs", body, [...trend.points.keys()].reverse(), line, 15);
  const note = "Newest first. Began and Ended count failures, and Fallback counts cases.";
  return card("Runs", note, html("table.runs", heads(titles), body), more);
}

/** On a narrow screen, each cell shows the title of its column. */
function labelledCells(contents, titles) {
  return contents.map((content, at) => html("td", { "data-column": titles[at] }, content));
}

/** Failures that have ended, and those that the latest run did not judge. */
function earlierFailures(trend, selected, failing, isFiltered) {
  const idsOf = (members) => new Set(members.map((row) => row.id));
  const [selectedIds, failingIds] = [idsOf(isFiltered ? selected : []), idsOf(failing)];
  const episodes = trend.episodes
    .filter(({ id }) => !isFiltered || selectedIds.has(id))
    .filter(({ id, ended }) => ended !== null || !failingIds.has(id))
    .sort((a, b) => b.onset.began - a.onset.began);
  if (!episodes.length) return null;

  const titles = ["Case", "Began", "Ended", "Changed when it began"];
  const line = ({ id, onset, ended }) => {
    const cells = [
      `run ${onset.began + 1}`,
      ended === null ? "not judged in the latest run" : `run ${ended + 1}`,
      onset.changed.join("; ") || (onset.began > 0 && "no version"),
    ];
    return html("tr", rowHead(caseName(id)), labelledCells(cells, titles.slice(1)));
  };
  const body = html("tbody");
  const more = pager("earlier", body, episodes, line, 15);
  const note = "Failures that the latest run does not have.";
  return card("Earlier failures", note, html("table.runs", heads(titles), body), more);
}

function gateLabel({ passed, isInconclusive }) {
  if (isInconclusive) return statusLabel("unjudged", "inconclusive");
  return passed ? statusLabel("pass", "passed") : statusLabel("fail", "failed");
}
