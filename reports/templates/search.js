// The search. It looks at all that the page shows of a case, in one run at a time.

// Ways to write an op in full. The results have its bare name.
const ATEN_NAME = /^(?:torch\.ops\.)?aten(?:::|\.)(\w+)/i;
const TORCH_NAME = /^(?:torch\.)?(?:Tensor|F|nn\.functional)\.(.+)|^torch\.(.+)/i;
const FAILURE_TEXTS = ["call", "detail", "diagnosis", "dtype", "kind", "signal", "stack", "stderr"];
const PART_OF_A_VALUE = /^([-+.()\dej]|inf|nan|true|false)+$/i;

/** Each word as a pattern, and as the start of an op's name if it is written as one in full. */
function wordsOf(query) {
  // The page shows `this` as code, without the backticks that the results have around it.
  const literal = (text) => text.replace(/[^\w]/g, (mark) => "`?\\" + mark + "`?");
  const words = query.replaceAll("`", "").split(/\s+/).filter(Boolean);
  return words.map((given) => {
    const word = data.dtypes.find((dtype) => `torch.${dtype}` === given) ?? given;
    const op = (ATEN_NAME.exec(word) ?? TORCH_NAME.exec(word))?.slice(1).find(Boolean);
    return {
      name: (op ?? word).toLowerCase(),
      pattern: new RegExp(literal(word), "i"),
      mayBeValue: PART_OF_A_VALUE.test(word),
      opPattern: op && new RegExp(`^(nn\\.functional\\.)?${literal(op)}`, "i"),
    };
  });
}

/** Whether a word is in any of these names of ops, or in the text that goes with them. */
function isInNames({ pattern, opPattern }, ops, text) {
  return pattern.test(text) || ops.some((op) => pattern.test(op) || opPattern?.test(op));
}

/** Ranks a name that is one of the words before one that only holds a word, and then the rest. */
function closeness(words, name) {
  if (words.some((word) => word.name === name.toLowerCase())) return 0;
  return words.some((word) => word.pattern.test(name)) ? 1 : 2;
}

/** Makes a test of whether a word is in what an open case of this run shows. */
function outcomeTest({ pattern, opPattern, mayBeValue }, { causes, culprits }) {
  const has = (text) => text !== undefined && pattern.test(text);
  const isOp = (name) => pattern.test(name) || opPattern?.test(name);
  const inTable = (table) => table && pairs(table).some(has);
  const inElement = ([, actual, low, high]) => has(actual) || has(low) || has(high);
  const inCause = causes.map(({ title }) => has(title));
  const inCulprit = culprits.map(({ op, symptom }) => isOp(op) || has(symptom));

  const inFailure = (failure) =>
    FAILURE_TEXTS.some((name) => has(failure[name])) ||
    inTable(failure.arguments) ||
    // The values are most of the data, so a word that cannot be part of one is not looked for.
    (mayBeValue && failure.elements?.some(inElement));
  const inOutcome = (outcome) =>
    has(outcome.status) ||
    has(MARK_NAMES[outcome.mark]) ||
    has(outcome.message) ||
    has(outcome.excuse) ||
    has(outcome.where) ||
    outcome.aten?.some(isOp) ||
    outcome.variations?.some(has) ||
    outcome.modules?.some(has) ||
    inTable(outcome.findings) ||
    inTable(outcome.observed) ||
    inTable(outcome.refused) ||
    inTable(outcome.unchecked) ||
    (outcome.fallbacks && has("fell back")) ||
    (outcome.isNew && has("new failure")) ||
    (outcome.isGuess && has("probably")) ||
    (outcome.known && ["known", outcome.known.reason, outcome.known.link].some(has)) ||
    (outcome.cause && inCause[outcome.cause - 1]) ||
    (outcome.culprit && inCulprit[outcome.culprit - 1]) ||
    (outcome.failure && inFailure(outcome.failure));

  // Thousands of cases may share one outcome.
  const answers = new Array(data.outcomes.length);
  return (outcome) => (answers[outcome.number] ??= Boolean(inOutcome(outcome)));
}

function wordTest(word) {
  const { pattern, opPattern } = word;
  const inOutcome = runs.map((run) => outcomeTest(word, run));
  const isOp = (name) => name && (pattern.test(name) || opPattern?.test(name));
  return (row, run) =>
    pattern.test(row.id) ||
    inOutcome[run](row.outcomes[run]) ||
    isOp(row.op) ||
    isOp(row.opinfo) ||
    (row.change && pattern.test(row.change.direction)) ||
    (runs[run].trend && pattern.test(beginningOf(row, run) ?? ""));
}

function searchTest(query) {
  const tests = wordsOf(query).map(wordTest);
  return (row, run) => tests.every((test) => test(row, run));
}
