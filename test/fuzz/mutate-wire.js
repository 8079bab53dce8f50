'use strict';

// Changes one field of an encoded message, at any depth, and keeps every length true.
const { Reader, Writer, types } = require('protobufjs');
const { NUMBERS, WORDS, mutateBytes, mutateText } = require('./mutate-bytes');

const DELIMITED = 2;
const isMessage = type => Boolean(type?.fieldsArray);

function split(bytes) {
  const reader = Reader.create(bytes);
  const parts = [];
  while (reader.pos < reader.len) {
    const tag = reader.uint32();
    const start = reader.pos;
    if ((tag & 7) === DELIMITED) parts.push({ tag, bytes: reader.bytes() });
    else parts.push({ tag, bytes: bytes.subarray(start, reader.skipType(tag & 7).pos) });
  }
  return parts;
}

function join(parts) {
  const chunks = parts.flatMap(({ tag, bytes }) => {
    const head = Writer.create().uint32(tag);
    return [((tag & 7) === DELIMITED ? head.uint32(bytes.length) : head).finish(), bytes];
  });
  return Buffer.concat(chunks);
}

const delimited = (id, bytes) => ({ tag: (id << 3) | DELIMITED, bytes: Buffer.from(bytes) });

/** A map's entry, in the shape of a message type. */
const entryOf = ({ type, resolvedType }) => ({
  fieldsArray: [
    { id: 1, type: 'string' },
    { id: 2, type, resolvedType },
  ],
});

/** `typeOf` finds the message that a type URL names. */
function createWireMutator(dice, typeOf = () => undefined) {
  /** Values that have been seen, by type, since a made-up one seldom gets far. */
  const seen = new Map();
  const remember = (type, bytes) => {
    const values = seen.get(type) ?? seen.set(type, []).get(type);
    values[values.length < 64 ? values.length : dice.below(64)] = bytes;
  };

  function invent(field, depth) {
    const type = field.map ? entryOf(field) : field.resolvedType;
    if (isMessage(type)) {
      if (seen.has(type) && dice.oneIn(2)) return delimited(field.id, dice.pick(seen.get(type)));
      const { length } = type.fieldsArray;
      const chosen = type.fieldsArray.filter(() => depth < 4 && dice.below(length + 1) < 2);
      return delimited(field.id, join(chosen.map(inner => invent(inner, depth + 1))));
    }
    const scalar = type ? 'int32' : field.type;
    if (types.basic[scalar] === DELIMITED) {
      return delimited(field.id, dice.pick(dice.oneIn(2) ? WORDS : ['a', 'x-a', '/a']));
    }
    const odd = /float|double/.test(scalar) ? [NaN, Infinity, -1, 0.5, 1e-300] : [-1, -(2 ** 31)];
    const value = type && !dice.oneIn(5) ? dice.below(6) : dice.pick([...NUMBERS, ...odd]);
    const bytes = Writer.create()[scalar](value).finish();
    return { tag: (field.id << 3) | types.basic[scalar], bytes };
  }

  /** Every message within `bytes`, with a function that gives the whole after changing it. */
  function* sites(type, bytes, rebuild) {
    let parts;
    try {
      parts = split(bytes);
    } catch {
      return;
    }
    if (type.fullName) remember(type, bytes);
    yield { type, parts, rebuild };
    for (const [index, { tag, bytes }] of parts.entries()) {
      const field = type.fieldsArray.find(({ id }) => id === tag >>> 3);
      if (!field || (tag & 7) !== DELIMITED) continue;
      let inner = field.map ? entryOf(field) : field.resolvedType;
      if (type.name === 'Any' && field.id === 2) inner = typeOf(parts[0].bytes.toString());
      if (!isMessage(inner)) continue;
      yield* sites(inner, bytes, bytes => rebuild(join(parts.with(index, { tag, bytes }))));
    }
  }

  return (root, bytes) => {
    const site = dice.pick([...sites(root, bytes, whole => whole)]);
    if (!site || dice.oneIn(10)) return mutateBytes(bytes, dice);
    const { type, parts, rebuild } = site;
    const at = dice.below(parts.length);
    const part = parts[at];
    const field = part && type.fieldsArray.find(({ id }) => id === part.tag >>> 3);
    const read = type.fieldsArray.filter(({ type }) => !type.startsWith('mesh.'));
    const add = () => [...parts, invent(dice.pick(read) ?? { id: 99, type: 'string' }, 0)];
    if (!field || dice.oneIn(2)) return rebuild(join(add()));
    const change = bytes => parts.with(at, { ...part, bytes });
    const changed = dice.pick([
      () => parts.toSpliced(at, 1),
      () => [...parts, ...Array(dice.oneIn(20) ? 200 : 1).fill(part)],
      () => parts.with(at, invent(field, 0)),
      () => parts.with(at, invent(field, 0)),
      () => parts.with(at, { ...part, tag: (dice.below(40) << 3) | (part.tag & 7) }),
      () => change(Buffer.from(mutateText(part.bytes.toString(), dice))),
      () => change(mutateBytes(part.bytes, dice)),
    ])();
    return rebuild(join(changed));
  };
}

module.exports = { createWireMutator, delimited, join };
