'use strict';

// The generated codecs, held to protobufjs's reflection. No public API reaches every message.
const assert = require('node:assert/strict');
const fs = require('node:fs');
const path = require('node:path');
const { Field, Root, Type, Writer, loadSync } = require('protobufjs');
const t = require('tap');
const { root } = require('../../dist/wire/json');
const { MessageReader } = require('../../dist/wire/runtime');
const { readName, splitRepeated } = require('../../dist/wire/fields');
const { root: linkerdRoot } = require('../support/linkerd/wire');
const { seededRandom } = require('../support/mesh');

const istioCaRoot = loadSync(path.join(__dirname, '../../proto/istio-ca/ca.proto')).resolveAll();
const MODULES = path.join(__dirname, '../../proto/modules');
const ROUNDS = 12;

const random = seededRandom();
const below = count => Math.floor(random() * count);
const pick = list => list[below(list.length)];
const some = make => Array.from({ length: below(3) }, make);

const bits = () => pick([0, 1, -1, 2 ** 31 - 1, -(2 ** 31), below(2 ** 32) | 0]);
const SCALARS = {
  string: () => pick(['', 'a', 'constructor', '\ufeffé\ufffd😀', 'long'.repeat(40)]),
  bytes: () => Buffer.from(some(() => below(256))),
  bool: () => random() < 0.5,
  double: () => pick([0, -0, NaN, -Infinity, random()]),
  32: bits,
  64: () => (random() < 0.5 ? below(2 ** 53) : { low: bits(), high: bits() }),
};
SCALARS.float = SCALARS.double;
SCALARS.fixed64 = () => (BigInt(bits() >>> 0) << 32n) | BigInt(bits() >>> 0);

// In a message with no fields, protobufjs mistakes the tag of an unknown field for its number.
const FILLER = 2 ** 28;
const fieldsOf = type => type.fieldsArray.filter(({ id }) => id !== FILLER);
const isMarker = field => field.type.startsWith('mesh.');
const isDeferred = ({ options }) => Boolean(options?.['(http)'] ?? options?.['(deferred)']);
const isMessage = field => field.resolvedType instanceof Type;

/**
 * The named messages and all that they use, less the marker fields, which no codec has. Of a
 * message with deferred fields, a codec has either those or the others.
 */
function typesUnder(source, names, deferred = false) {
  const schema = Root.fromJSON(source.toJSON()).resolveAll();
  const types = new Set(names.map(name => schema.lookupType(name)));
  for (const type of types) {
    const isSplit = type.fieldsArray.some(isDeferred);
    const isUnread = field => isMarker(field) || (isSplit && isDeferred(field) !== deferred);
    for (const field of type.fieldsArray.filter(isUnread)) type.remove(field);
    if (type.fieldsArray.length === 0) type.add(new Field('filler', FILLER, 'bool'));
    for (const field of type.fieldsArray.filter(isMessage)) types.add(field.resolvedType);
  }
  return types;
}

function randomMessage(type, depth = 0) {
  const message = {};
  const chosen = new Set();
  for (const field of fieldsOf(type)) {
    if (random() < 0.4 || chosen.has(field.partOf) || (isMessage(field) && depth > 1)) continue;
    if (field.partOf) chosen.add(field.partOf);
    const value = isMessage(field)
      ? () => randomMessage(field.resolvedType, depth + 1)
      : SCALARS[field.resolvedType ? 32 : field.type.replace(/^(?!fixed64)\D+(?=\d)/, '')];
    if (field.map)
      message[field.name] = Object.fromEntries(some(() => [SCALARS.string(), value()]));
    else message[field.name] = field.repeated ? some(value) : value();
  }
  return message;
}

/** Our codecs take a fixed64 as a bigint, and protobufjs takes it as text. */
function withoutBigints(value) {
  if (typeof value === 'bigint') return String(value);
  if (Array.isArray(value)) return value.map(withoutBigints);
  if (typeof value !== 'object' || Buffer.isBuffer(value)) return value;
  return Object.fromEntries(Object.entries(value).map(([key, v]) => [key, withoutBigints(v)]));
}

/** What a message says, in a form that does not depend on who decoded it. */
function plain(type, message) {
  const result = {};
  for (const { name } of type.oneofsArray) result[name] = message[name];
  for (const field of fieldsOf(type)) {
    const convert = value => {
      if (value === null) return null;
      if (isMessage(field)) return plain(field.resolvedType, value);
      if (field.long) return String(value);
      return field.bytes ? [...value] : value;
    };
    const value = message[field.name];
    // protobufjs gives some members that are not set their default, where we give null.
    if (field.partOf && message[field.partOf.name] !== field.name) {
      if (Object.hasOwn(message, field.name)) assert.equal(value, null);
    } else if (field.map) {
      result[field.name] = new Map(Object.entries(value).map(([key, v]) => [key, convert(v)]));
    } else result[field.name] = field.repeated ? value.map(convert) : convert(value);
  }
  return result;
}

const delimited = (number, ...parts) =>
  Writer.create()
    .uint32(number * 8 + 2)
    .bytes(Buffer.concat(parts))
    .finish();

/** A field of any wire type, often with a number that the message knows as something else. */
function strayField(type) {
  const number = pick([below(40), ...fieldsOf(type).map(({ id }) => id)]);
  const tag = wireType => Writer.create().uint32(number * 8 + wireType);
  return pick([
    () => tag(0).int64(SCALARS[64]()),
    () => tag(1).double(random()),
    () => tag(2).bytes(SCALARS.bytes()),
    () =>
      tag(3)
        .uint32(8)
        .uint32(1)
        .uint32(pick([number, 1]) * 8 + 4),
    () => tag(5).fixed32(bits()),
  ])().finish();
}

function* variantsOf(type) {
  const encode = () => type.encode(withoutBigints(randomMessage(type))).finish();
  const bytes = encode();
  yield bytes;
  yield Buffer.concat([bytes, encode()]);
  yield Buffer.concat([strayField(type), bytes, strayField(type)]);
  yield bytes.subarray(0, below(bytes.length));
  if (bytes.length > 0) yield bytes.with(below(bytes.length), below(256));
}

function attempt(decode) {
  try {
    return decode();
  } catch (error) {
    // A TypeError is a bug in the decoder, unless it is TextDecoder's refusal.
    if (error instanceof TypeError && !error.code) throw error;
    return undefined;
  }
}

const CHECKS = {
  decode(type, codec) {
    for (const bytes of variantsOf(type)) {
      const [ours, theirs] = [codec, type]
        .map(decoder => attempt(() => decoder.decode(bytes)))
        .map(message => message && plain(type, message));
      const input = `${type.fullName} ${Buffer.from(bytes).toString('hex')}`;
      assert.deepEqual({ input, message: ours }, { input, message: theirs });
    }
  },
  encode(type, codec) {
    const message = randomMessage(type);
    const [ours, theirs] = [codec.encode(message), type.encode(withoutBigints(message))].map(
      writer => plain(type, type.decode(writer.finish())),
    );
    assert.deepEqual(ours, theirs);
  },
};

for (const file of fs.readdirSync(MODULES)) {
  const name = path.basename(file, '.json');
  const generated = require(`../../dist/wire/generated/${name}`);
  const { deferred, ...lists } = require(path.join(MODULES, file));
  for (const [direction, names] of Object.entries(lists)) {
    if (direction === 'common') continue;
    t.test(`the messages of ${name} ${direction} as protobufjs's do`, async t => {
      for (const type of typesUnder(
        name.startsWith('linkerd-')
          ? linkerdRoot
          : name.startsWith('istio-ca-')
            ? istioCaRoot
            : root,
        names,
        deferred,
      )) {
        const steps = type.fullName.slice(1).split('.');
        const codec = steps.reduce((namespace, step) => namespace[step], generated);
        t.doesNotThrow(() => {
          for (let i = 0; i < ROUNDS; i++) CHECKS[direction](type, codec);
        }, type.name);
      }
    });
  }
}

const { Struct } = require('../../dist/wire/generated/config').google.protobuf;
const text = (number, value) => delimited(number, Buffer.from(value));
const entry = (key, ...values) =>
  delimited(1, text(1, key), ...values.map(value => delimited(2, value)));

t.test('a value that appears twice in a map entry is merged', async t => {
  const holding = key => delimited(5, entry(key));
  const { fields } = Struct.decode(entry('__proto__', holding('a'), holding('b')));
  t.strictSame(Object.keys(fields.__proto__.structValue.fields), ['a', 'b']);
});

t.test('unread fields cannot multiply their cost by being nested deeply', async t => {
  let bytes = Buffer.alloc(20_000, Buffer.from([9 << 3, 0]));
  for (let i = 0; i < 33; i++) bytes = entry('k', delimited(5, bytes));
  const reader = new MessageReader(bytes);
  Struct.decode(reader);
  t.equal(reader.unread[0].path, `${'fields["k"].struct_value.'.repeat(33)}#9`);
  t.ok(reader.unread.length < 5000);
  t.throws(() => Struct.decode(entry('k', delimited(5, bytes))), /nested over 100 deep/);
});

t.test('a resource is filed under the name that its decoder sees', async t => {
  t.equal(readName(Buffer.concat([text(1, 'first'), text(2, 'x'), text(1, 'last')])), 'last');
  const broken = text(2, 'cut short').subarray(0, 4);
  t.equal(readName(Buffer.concat([text(1, 'named'), broken])), 'named', 'even if it is broken');
  t.throws(() => readName(broken));
});

t.test('a length of over 32 bits is not taken for a short one', async t => {
  const bytes = Writer.create()
    .uint32(18)
    .uint64(2 ** 32)
    .finish();
  t.throws(() => splitRepeated(bytes, 2), /invalid length/);
});
