// One case: its line in a list, and all that is known about it.

const REPEATS_THE_MESSAGE = /^(new failure|failure in a new case|undeclared unsupported):/;

function caseLine(row, run, isOpen) {
  const { mark, message, known, findings, fallbacks } = row.outcomes[run];
  const summary = [
    statusLabel(mark),
    html(
      "span.name",
      caseName(row.id),
      known && html("span.tag", "known"),
      Object.keys(findings ?? {}).map((category) => html("span.tag.new", category)),
      message && html("small", message.replaceAll("`", "")),
      fallbacks && html("small", `Fell back: ${fallbacks.join(", ")}`),
    ),
  ];
  return disclosure(`case ${row.id} ${run}`, "case", summary, () => caseDetail(row, run), isOpen);
}

function caseDetail(row, run) {
  const failure = row.outcomes[run].failure ?? {};
  const output = (title, text) => text && [html("h3", title), code(text)];
  return [
    failure.call && callOf(failure).map(keepNumbersWhole),
    keepNumbersWhole(facts(row, run)),
    failure.elements && keepNumbersWhole(evidence(row.op, failure)),
    output("Stack", failure.stack),
    output("Standard error", failure.stderr),
    actions(row, run),
  ];
}

const evidence = (op, failure) => html("div.evidence", elementTable(failure), chartOf(op, failure));
const pairs = (object) => Object.entries(object ?? {}).map(([name, value]) => `${name}: ${value}`);

/** Inputs that were indented under a program would read as more of its lines. */
function callOf({ call, arguments: inputs }) {
  if (!call.includes("\n")) return [code([call, ...pairs(inputs)].join("\n  "))];
  const program = html("pre.program", { tabindex: 0 }, call);
  return inputs ? [program, code(pairs(inputs).join("\n"))] : [program];
}

function facts(row, run) {
  const outcome = row.outcomes[run];
  const { known, findings, variations, fallbacks, failure = {} } = outcome;
  const tally = (counts, noun) =>
    counts &&
    withCode(
      Object.entries(counts)
        .map(([why, count]) => `${counted(count, noun)}: ${why}`)
        .join("\n"),
    );
  const result = failure.detail ?? outcome.message;
  // Some findings only repeat the message.
  const news = pairs(findings).filter((finding) => !REPEATS_THE_MESSAGE.test(finding));
  const entries = {
    // A compiler's error points into its source with a line of marks, which needs a fixed width.
    Result: result?.includes("\n") ? code(result) : result && withCode(result),
    Kind: failure.kind,
    Where: outcome.where,
    Diagnosis: failure.diagnosis && html("strong", withCode(failure.diagnosis)),
    Culprit: culpritLink(outcome, run),
    Began: beginningOf(row, run),
    Signal: failure.signal,
    "Fails with": variations?.map((variation) => [html("code.pill", variation), " "]),
    Gate: news.length > 0 && withCode(news.join("\n")),
    "To get it judged": outcome.remedy,
    Baseline: known && [known.reason || "No reason given.", " ", ticket(known.link)],
    Excused: outcome.excuse,
    Observed: pairs(outcome.observed).join("\n"),
    Refused: tally(outcome.refused, "call"),
    "Not checked": tally(outcome.unchecked, "check"),
    Unjudged: outcome.unjudged && `${number(outcome.unjudged)} of those had a right answer`,
    "Free elements": outcome.free_elements && number(outcome.free_elements),
    "ATen ops": outcome.aten?.join(", "),
    "Fell back": fallbacks && `${fallbacks.join(", ")}, to ${runs[run].fallbackTarget}`,
    "Where it ran": outcome.unplaced && `Unknown for ${outcome.unplaced.join(", ")}`,
    Seed: outcome.seed && `${outcome.seed}. It passed with the run's own.`,
    Modules: outcome.modules?.join("\n"),
    Checks: number(runs[run].checksOf[row.at]),
  };
  const present = Object.entries(entries).filter(([, value]) => value);
  return html("dl.facts", present.map(([name, value]) => [html("dt", name), html("dd", value)]));
}

function culpritLink(outcome, run) {
  const culprit = culpritOf(outcome, run);
  if (!culprit) return null;
  const href = linkTo({ view: "cases", run, culprit: culprit.op });
  return [outcome.isGuess && "probably ", html("a", { href }, html("code", culprit.op))];
}

function ticket(link) {
  return /^https?:\/\//i.test(link) ? html("a", { href: link, rel: "noreferrer" }, link) : link;
}

function elementTable({ dtype, elements }) {
  const flagged = (value) => html("span.status.fail", html("span.offscreen", "wrong: "), value);
  const lines = elements.map(([position, actual, low, high, wrong]) =>
    html(
      wrong ? "tr.wrong" : "tr",
      rowHead(`[${position.join(", ")}]`),
      html("td", { "data-column": "expected" }, low === high ? low : `${low} to ${high}`),
      html("td", { "data-column": "actual" }, wrong ? flagged(actual) : actual),
    ),
  );
  const titles = ["Index", dtype ? `Expected ${dtype}` : "Expected", "Actual"];
  return html("table.elements", heads(titles), html("tbody", lines));
}
