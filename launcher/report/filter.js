// The filter box: words to search for, and conditions as those of --where.

const ORDERINGS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

const asNumber = (value) => (value == null || String(value).trim() === "" ? NaN : Number(value));

/** A function that tells whether a run passes. `run.values` maps its keys and metrics to values. */
function parseFilter(text, runs) {
  const terms = text.replace(/\s*(<=|>=|!=|==|=|<|>)\s*/g, "$1").match(/(?:"[^"]*"|\S)+/g) ?? [];
  const tests = terms.map((term) => {
    const [, name, sign, wanted] = term.match(/^([^"<>=!]+)(<=|>=|!=|==|=|<|>)(.*)$/) ?? [];
    return sign ? condition(fullName(name, runs), sign, wanted) : search(term.replaceAll('"', ""));
  });
  return (run) => tests.every((test) => test(run));
}

function search(word) {
  const lower = word.toLowerCase();
  return (run) => [run.name, run.label, run.state, run.reason].join(" ").toLowerCase().includes(lower);
}

/** A key may be shortened to its end, as learning_rate, where that leaves no doubt. */
function fullName(name, runs) {
  const names = [...new Set(runs.flatMap((run) => [...run.values.keys()]))];
  const fits = (each) => each.endsWith(`.${name}`);
  if (names.includes(name)) return name;
  if (names.filter(fits).length === 1) return names.find(fits);
  const hint = names.filter(fits).join(" or ") || names.find((each) => each.includes(name));
  throw new Error(`No run has the key or metric ${name}.${hint ? ` Did you mean ${hint}?` : ""}`);
}

function condition(name, sign, wanted) {
  if (sign in ORDERINGS) {
    if (Number.isNaN(asNumber(wanted))) throw new Error(`${name}${sign} needs a number.`);
    return (run) => ORDERINGS[sign](asNumber(run.values.get(name)), asNumber(wanted));
  }
  const choices = wanted.startsWith('"') ? [wanted.replaceAll('"', "")] : [wanted, ...wanted.split(",")];
  return (run) => {
    const value = run.values.get(name);
    const isEqual = (each) => String(value) === each || (!run.texts.has(name) && asNumber(value) === asNumber(each));
    return choices.some(isEqual) !== (sign === "!=");
  };
}
