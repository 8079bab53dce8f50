'use strict';

// Changes one value of a JSON document, and writes documents out as people do.
const YAML = require('yaml');
const { NUMBERS, WORDS, mutateBytes, mutateText } = require('./mutate-bytes');

function* slots(value) {
  if (typeof value !== 'object' || value === null) return;
  for (const key of Object.keys(value)) {
    yield [value, key];
    yield* slots(value[key]);
  }
}

/** Assignment would take `__proto__` for the prototype, where JSON.parse makes it a key. */
const set = (holder, key, value) =>
  Object.defineProperty(holder, key, {
    value,
    enumerable: true,
    writable: true,
    configurable: true,
  });

/** Parts of `donors` are grafted in. The document given to the result is left as it was. */
function createJsonMutator(dice, donors) {
  const grafts = [...slots(donors)].map(([holder, key]) => [key, holder[key]]);
  const odd = () =>
    dice.pick([
      ...[null, true, false, -1, 0.5, {}, [], [null], [[]], { toString: 1 }],
      ...[dice.pick(NUMBERS), dice.pick(WORDS), dice.pick(grafts)[1]],
    ]);

  return document => {
    const top = JSON.parse(JSON.stringify([document]));
    const [holder, key] = dice.pick([...slots(top)]);
    const value = holder[key];
    const put = next => set(holder, key, next);
    const add = (name, next) =>
      Array.isArray(holder) ? holder.push(next) : set(holder, name, next);
    const remove = () => (Array.isArray(holder) ? holder.splice(key, 1) : delete holder[key]);
    const camelCase = key.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
    dice.pick([
      remove,
      () => put(odd()),
      () => put(odd()),
      () => put(typeof value === 'string' ? mutateText(value, dice) : dice.pick(NUMBERS)),
      () => put(typeof value === 'string' ? mutateText(value, dice) : [value]),
      () => put(dice.pick(grafts.filter(([name]) => name === key))?.[1] ?? null),
      () => add(...dice.pick(grafts)),
      () => add(camelCase, value),
      () => remove() && add(mutateText(key, dice), value),
      () => put(Array.from({ length: 110 }).reduce(inner => ({ [key]: inner }), value)),
    ])();
    return top[0] ?? null;
  };
}

/** As JSON or YAML, in UTF-8 or UTF-16, and now and then damaged. */
function save(document, dice) {
  let text = dice.oneIn(3)
    ? YAML.stringify(document)
    : JSON.stringify(document, null, dice.below(2));
  if (dice.oneIn(10)) text = `\ufeff${text.replaceAll('\n', '\r\n')}`;
  let bytes = Buffer.from(text, dice.oneIn(30) ? 'utf16le' : 'utf8');
  while (dice.oneIn(4)) bytes = mutateBytes(bytes, dice);
  return bytes;
}

module.exports = { createJsonMutator, save };
