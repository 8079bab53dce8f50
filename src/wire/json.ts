// Turns proto-JSON into the bytes that a control plane would send, so that JSON and gRPC share one
// decoder. It uses reflection, which is slow to load: keep it off the main path.
import { fromJson } from 'protobufjs/ext/protojson.js';
import { type Enum, Namespace, Root, Type, type Field, type NamespaceBase } from 'protobufjs/light';
import { messageOf } from '../util/errors';
import { listSome, printable, quote, snakeCase, truncate } from '../util/text';
import { schema } from './generated/schema';

const MAX_DEPTH = 100;
const MAX_DETAIL_LENGTH = 300;
const NO_BYTES = new Uint8Array(0);

/** Every message of proto/, with the fields that the static decoders leave unread. */
export const root = Root.fromJSON(schema);
root.resolveAll();

export interface EncodedAny {
  readonly typeUrl: string;
  readonly bytes: Uint8Array;
}

/** Proto-JSON that does not fit the schema. `path` is spelt as in the input. */
export class JsonError extends Error {
  override readonly name = 'JsonError';

  constructor(
    readonly path: string,
    problem: string,
  ) {
    super(printable(`${truncate(path, MAX_DETAIL_LENGTH) || 'the message'} ${problem}`));
  }
}

/** Encodes a message of the schema, named in full: `envoy.config.cluster.v3.Cluster`. */
export function encodeJson(typeName: string, json: unknown): Uint8Array {
  const type = root.lookupType(typeName);
  return type.encode(readMessage(type, json, '', 0)).finish();
}

/** Encodes an object that has an `@type`. A type outside the schema gets an empty body. */
export function encodeAny(json: unknown): EncodedAny {
  return readAny(json, '', 0);
}

/** The message that a type URL names, if the schema has it. */
export function typeOf(typeUrl: string): Type | undefined {
  return typesByName.get(typeUrl.slice(typeUrl.lastIndexOf('/') + 1));
}

// Root.lookup() also accepts partial names, which would give a foreign type one of our messages.
const typesByName = new Map<string, Type>();
const fieldsByKey = new Map<Type, Map<string, Field>>();
(function index(namespace: NamespaceBase): void {
  for (const nested of namespace.nestedArray) {
    if (nested instanceof Type) {
      typesByName.set(nested.fullName.slice(1), nested);
      const fields = new Map<string, Field>();
      for (const field of nested.fieldsArray) {
        for (const key of [field.name, field.jsonName, field.protoName]) {
          if (key) fields.set(key, field);
        }
      }
      fieldsByKey.set(nested, fields);
    }
    if (nested instanceof Namespace) index(nested);
  }
})(root);

const child = (path: string, key: string): string => (path ? `${path}.${key}` : key);
const Any = root.lookupType('google.protobuf.Any');
const isWellKnown = (type: Type): boolean => type.parent === Any.parent;

function asObject(json: unknown, path: string): Record<string, unknown> {
  if (typeof json !== 'object' || json === null || Array.isArray(json)) {
    throw new JsonError(path, 'must be an object');
  }
  return json as Record<string, unknown>;
}

function readAny(json: unknown, path: string, depth: number): EncodedAny {
  const { '@type': typeUrl, ...body } = asObject(json, path);
  if (typeof typeUrl !== 'string' || !typeUrl) {
    throw new JsonError(child(path, '@type'), 'must be a type URL');
  }
  const type = typeOf(typeUrl);
  if (!type) return { typeUrl, bytes: NO_BYTES };
  const message = isWellKnown(type)
    ? readMessage(type, body.value, child(path, 'value'), depth + 1)
    : readMessage(type, body, path, depth + 1);
  return { typeUrl, bytes: type.encode(message).finish() };
}

/** Walks the structure, to know the path of a fault; protobufjs reads the values. */
function readMessage(type: Type, json: unknown, path: string, depth: number): object {
  if (depth > MAX_DEPTH) throw new JsonError(path, `is nested more than ${MAX_DEPTH} deep`);
  if (type === Any) {
    if (Object.keys(asObject(json, path)).length === 0) return {};
    const { typeUrl, bytes } = readAny(json, path, depth);
    return { type_url: typeUrl, value: bytes };
  }
  if (isWellKnown(type)) return readValue(type, json, path);

  const message: Record<string, unknown> = {};
  const keysSeen = new Map<object, string>();
  for (const [key, value] of Object.entries(asObject(json, path))) {
    if (value === undefined) continue;
    const at = child(path, key);
    const field = fieldsByKey.get(type)?.get(key);
    if (!field) throw new JsonError(at, `is not a known field of ${type.name}${hint(type, key)}`);
    if (value === null) continue;
    const rival = keysSeen.get(field.partOf ?? field);
    if (rival) throw new JsonError(at, `cannot be set together with ${rival}`);
    keysSeen.set(field.partOf ?? field, key);
    const read = readField(type, field, value, at, depth);
    if (read !== undefined) message[field.name] = read;
  }
  return message;
}

function readField(
  parent: Type,
  field: Field,
  json: unknown,
  path: string,
  depth: number,
): unknown {
  const type = field.resolvedType;
  // Only the presence of a marker field matters, and proto3 leaves a default value off the wire.
  if (field.type.startsWith('mesh.')) return isDefault(json) ? undefined : {};
  // The commonest value needs no conversion, and fromJson() costs several times as much as this.
  if (field.type === 'string' && !field.repeated && !field.map && isPlainText(json)) return json;
  if (!(type instanceof Type)) {
    const message = readValue(parent, { [field.name]: json }, path, type);
    return Object.hasOwn(message, field.name) ? message[field.name] : undefined;
  }
  if (field.map) {
    const map = Object.create(null) as Record<string, object>;
    for (const [key, value] of Object.entries(asObject(json, path))) {
      map[key] = readMessage(type, value, `${path}[${quote(key)}]`, depth + 1);
    }
    return map;
  }
  if (!field.repeated) return readMessage(type, json, path, depth + 1);
  if (!Array.isArray(json)) throw new JsonError(path, 'must be an array');
  return Array.from(json, (item, i) => readMessage(type, item, `${path}[${i}]`, depth + 1));
}

function readValue(
  type: Type,
  json: unknown,
  path: string,
  choices?: Enum | null,
): Record<string, unknown> {
  try {
    return fromJson(type, json) as unknown as Record<string, unknown>;
  } catch (error) {
    const problem = messageOf(error).replace(/^\.[\w.]+: /, '');
    const note = choices ? ` (${listSome(Object.keys(choices.values), String)})` : '';
    throw new JsonError(path, `is not valid: ${truncate(problem, MAX_DETAIL_LENGTH)}${note}`);
  }
}

/** Empty strings and surrogates have rules of their own, which are left to protobufjs. */
function isPlainText(json: unknown): boolean {
  return typeof json === 'string' && json !== '' && !/[\ud800-\udfff]/.test(json);
}

function isDefault(json: unknown): boolean {
  return !json || (Array.isArray(json) && json.length === 0);
}

/** Points to the field that a key differs from only in letter case or separators. */
function hint(type: Type, key: string): string {
  const letters = key.replace(/[_-]/g, '').toLowerCase();
  const field = type.fieldsArray.find(({ name }) => name.toLowerCase() === letters);
  return field ? `; did you mean ${snakeCase(field.name)}?` : '';
}
