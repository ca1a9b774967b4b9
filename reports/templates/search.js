// The search. It looks at all that the page shows of a case, in one run at a time.

// Ways to write an op in full. The results have its bare name.
const ATEN_NAME = /^(?:torch\.ops\.)?aten(?:::|\.)(\w+)/i;
const TORCH_NAME = /^(?:torch\.)?(?:Tensor|F|nn\.functional)\.(.+)|^torch\.(.+)/i;

/** Each word as a pattern, and as the start of an op's name if it is written as one in full. */
function wordsOf(query) {
  const literal = (text) => text.replace(/[^\w]/g, "\\$&");
  const words = query.replaceAll("`", "").split(/\s+/).filter(Boolean);
  return words.map((word) => {
    const op = (ATEN_NAME.exec(word) ?? TORCH_NAME.exec(word))?.slice(1).find(Boolean);
    return {
      pattern: new RegExp(literal(word), "i"),
      opPattern: op && new RegExp(`^(nn\\.functional\\.)?${literal(op)}`, "i"),
    };
  });
}

const namesOp = ({ opPattern }, ops) => opPattern && ops.some((op) => opPattern.test(op));

/** Whether a word is in any of these names of ops, or in the text that goes with them. */
function isInNames(word, ops, text) {
  return word.pattern.test(`${ops.join(" ")} ${text}`.replaceAll("`", "")) || namesOp(word, ops);
}

function textOf(outcome) {
  const { failure = {}, known = {} } = outcome;
  const parts = [
    ...[outcome.status, markName(outcome.mark), outcome.message, outcome.excuse, outcome.where],
    ...[failure.call, failure.detail, failure.diagnosis, failure.dtype, failure.kind],
    ...[failure.signal, failure.stack, failure.stderr, known.reason, known.link],
    ...[outcome.variations, atenNames(outcome), outcome.modules, outcome.fallbacks && "fell back"],
    ...[failure.arguments, outcome.findings, outcome.observed].flatMap(pairs),
    ...[outcome.refused, outcome.unchecked].flatMap(pairs),
  ];
  return parts.filter(Boolean).join("\n").replaceAll("`", "");
}

/** The table's values are not joined into the text, which would slow the first search. */
function isInElements(pattern, elements = []) {
  return elements.some(
    ([, actual, low, high]) => pattern.test(actual) || pattern.test(low) || pattern.test(high),
  );
}

function isInOutcome(word, outcome, run) {
  outcome.text ??= textOf(outcome);
  const culprit = culpritOf(outcome, run);
  const titles = `${causeOf(outcome, run)?.title ?? ""} ${culprit?.symptom ?? ""}`;
  return Boolean(
    word.pattern.test(outcome.text) ||
      isInNames(word, culprit ? [culprit.op] : [], titles) ||
      namesOp(word, atenNames(outcome)) ||
      isInElements(word.pattern, outcome.failure?.elements),
  );
}

/** Remembers its answers, since thousands of cases share one outcome or one place. */
function cached(test) {
  const answers = new Map();
  return (key) => {
    let answer = answers.get(key);
    if (answer === undefined) answers.set(key, (answer = Boolean(test(key))));
    return answer;
  };
}

function wordTest(word) {
  const inPlace = cached(({ op = "", opinfo = "" }) => isInNames(word, [op, opinfo], ""));
  const inOutcome = runs.map((_, run) => cached((outcome) => isInOutcome(word, outcome, run)));
  const isIn = (text) => text !== undefined && word.pattern.test(text);
  return (row, run) =>
    isIn(row.id) ||
    inPlace(row.place) ||
    inOutcome[run](row.outcomes[run]) ||
    isIn(row.change?.direction) ||
    isIn(beginningOf(row, run));
}

function searchTest(query) {
  const tests = wordsOf(query).map(wordTest);
  return (row, run) => tests.every((test) => test(row, run));
}
