// One device over time: three charts, the run in which each failure began, and a table of runs.
// `trend.py` does the counting.

const TREND_PLOT = { left: 58, right: 352, top: 12, bottom: 120, width: 360, height: 144 };
const MOST_LARGE_DOTS = 30;

for (const { trend } of runs) {
  if (!trend) continue;
  for (const episode of trend.episodes) {
    episode.onset = trend.onsets[episode.onset];
    episode.mark = markOf(episode);
  }
  const open = trend.episodes.filter(({ ended }) => ended === null);
  trend.currentById = new Map(open.map((episode) => [episode.id, episode]));
}

/** As in "run 7 (monday, 2026-03-02 01:00, nightly-412)". */
function runName({ points }, at) {
  const about = [points[at].name, points[at].started, points[at].build].filter(Boolean).join(", ");
  return `run ${at + 1}${about && ` (${about})`}`;
}

function changesAt(trend, { began, before, wasFailing, changed }) {
  if (began === 0) return "It may have begun before these runs.";
  const then = wasFailing ? "It failed otherwise" : "Last good";
  const earlier =
    before === null ? "No earlier run judged it." : `${then} in ${runName(trend, before)}.`;
  return `${earlier} ${changed.length ? `Changed: ${changed.join("; ")}.` : "No version changed."}`;
}

/** When a case's failure began, if it fails in this run and the run has a trend. */
function beginningOf(row, run) {
  const { trend } = runs[run];
  const episode = trend?.currentById.get(row.id);
  if (!episode) return undefined;
  const { onset, message } = episode;
  const how = onset.wasFailing ? ` Now: ${message}` : "";
  return `In ${runName(trend, onset.began)}. ${changesAt(trend, onset)}${how}`;
}

/** Tells whether the latest run judged the case, and found it failing as it has since its onset. */
const isCurrent = (row, run) =>
  runs[run].trend.currentById.has(row.id) &&
  runs[run].trend.currentById.get(row.id).status === row.outcomes[run]?.status;

function trendView(selected, state) {
  const { trend } = runs[state.run];
  if (!trend) return empty(`This report has no series of runs of ${runTitle(runs[state.run])}.`);
  return [
    trendCharts(trend, runs[state.run]),
    onsetList(trend, selected.filter((row) => isCurrent(row, state.run)), state.run),
    runTable(trend),
    earlierFailures(trend, state),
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
      "A hollow dot is a run that stopped early, or chose its cases otherwise than most.",
    html(
      "div.trends",
      trend.points.some(({ score }) => score !== null)
        ? lineChart(trend, "Score", "pass", "score", percent, latest.scoreText)
        : count("Cases that pass", "pass", "passes"),
      count("Failures", "fail", "failures"),
      count("Cases with a fallback", "fallback", "fallbacks"),
    ),
  );
}

function lineChart(trend, title, tone, field, format, latest) {
  const { left, right, top, bottom, width, height } = TREND_PLOT;
  const { points } = trend;
  const drawn = points
    .map((point, at) => ({ at, value: point[field], isJoined: point.isComparable }))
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
  const dot = ({ at, value, isJoined }) =>
    svg(
      isJoined ? "circle" : "circle.partial",
      { cx: x(at), cy: y(value), r: isJoined && points.length > MOST_LARGE_DOTS ? 1 : 3 },
      svg("title", `${format(value)} in ${runName(trend, at)}`),
    );
  // Only like runs are joined, or a run that stopped early would look like an improvement.
  const line = drawn.filter(({ isJoined }) => isJoined).map(({ at, value }) => [x(at), y(value)]);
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

function onsetTitle({ began, wasFailing }) {
  if (wasFailing) return "Got worse or changed in ";
  return began ? "Began in " : "Already in ";
}

/** The latest run's failures, by the run in which they began. The newest come first. */
function onsetList(trend, failing, run) {
  const groups = new Map();
  for (const row of failing) {
    const onset = trend.currentById.get(row.id).onset;
    if (!groups.has(onset)) groups.set(onset, []);
    groups.get(onset).push(row);
  }
  const render = ([onset, members]) => {
    const key = `onset ${onset.began} ${onset.before} ${onset.wasFailing}`;
    const name = (row) => culpritName(row.outcomes[run], run) ?? row.op;
    const summary = [
      html(
        "span.name",
        html("b", onsetTitle(onset), runName(trend, onset.began)),
        html("small", changesAt(trend, onset)),
        html("small", some([...new Set(members.map(name))].sort(), 12)),
      ),
      [...new Set(members.map((row) => row.outcomes[run].mark))].map((mark) => statusLabel(mark)),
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
  const titles = [
    ...["Run", "Gate", "Score", "Failures", "Crashes"],
    ...["Began", "Fixed", "Now unsupported", "Fallback", "Changed"],
  ];
  const line = (at) => {
    const point = trend.points[at];
    const cells = [
      gateLabel(point),
      point.scoreText,
      number(point.failures),
      number(point.crashes),
      ...[point.began, point.fixed, point.nowUnsupported].map((count) => at > 0 && number(count)),
      [
        number(point.fallbacks),
        point.newFallbacks.length > 0 && html("small", `new: ${some(point.newFallbacks, 5)}`),
      ],
      point.changed.map((change) => html("div", change)),
    ];
    const about = [point.started, point.build].map((text) => html("small", text));
    const name = rowHead(`${at + 1}. ${point.name}`, about);
    return html("tr", name, labelledCells(cells, titles.slice(1)));
  };
  const body = html("tbody");
  const more = pager("runs", body, [...trend.points.keys()].reverse(), line, 15);
  const note =
    "The newest comes first, and each figure counts cases. Crashes include hangs. " +
    "Began includes failures that got worse or changed.";
  return card("Runs", note, html("table.runs", heads(titles), body), more);
}

/** On a narrow screen, each cell shows the title of its column. */
function labelledCells(contents, titles) {
  return contents.map((content, at) => html("td", { "data-column": titles[at] }, content));
}

/** The status and the search are of the failure as it was. Other filters are of its case now. */
function episodeTest(state) {
  const ofTheCase = { ...state, status: "", q: "" };
  const ids = activeFilters(ofTheCase).length > 0 && new Set(select(ofTheCase).map(({ id }) => id));
  const words = wordsOf(state.q);
  const group = STATUS_GROUPS.get(state.status);
  const hasStatus = (episode) =>
    group ? group.test({ ...episode, isTrouble: true }) : episode.status === state.status;
  const textOf = ({ id, status, mark, message, ending, onset }) =>
    [id, status, markName(mark), message, ending, ...onset.changed].join(" ");
  return (episode) =>
    (!ids || ids.has(episode.id)) &&
    (!state.status || hasStatus(episode)) &&
    words.every((word) => word.pattern.test(textOf(episode)));
}

/** Failures that have ended, and those that the latest run did not judge. */
function earlierFailures(trend, state) {
  const current = new Set(rows.filter((row) => isCurrent(row, state.run)).map(({ id }) => id));
  const episodes = trend.episodes
    .filter(({ id, ended }) => ended !== null || !current.has(id))
    .filter(episodeTest(state))
    .sort((a, b) => b.onset.began - a.onset.began);
  if (!episodes.length) return null;

  const titles = ["Case", "Was", "Began", "Ended", "Changed when it began"];
  const line = ({ id, mark, message, onset, ended, ending }) => {
    const cells = [
      statusLabel(mark),
      runName(trend, onset.began),
      ended === null ? "not judged in the latest run" : `${ending} in ${runName(trend, ended)}`,
      onset.changed.join("; ") || (onset.began > 0 && "no version"),
    ];
    const name = rowHead(caseName(id), message && html("small", withCode(message)));
    return html("tr", name, labelledCells(cells, titles.slice(1)));
  };
  const body = html("tbody");
  const more = pager("earlier", body, episodes, line, 15);
  const note = "Failures that have ended or changed, or whose cases the latest run did not judge.";
  return card("Earlier failures", note, html("table.runs", heads(titles), body), more);
}

function gateLabel({ passed, isInconclusive }) {
  if (isInconclusive) return statusLabel("unjudged", "inconclusive");
  return passed ? statusLabel("pass", "passed") : statusLabel("fail", "failed");
}
