// Turns proto-JSON into the bytes that a control plane would send, so that JSON and gRPC share one
// decoder. It uses reflection, which is slow to load: keep it off the main path.
import { fromJson } from 'protobufjs/ext/protojson.js';
import { type Enum, type Field, Namespace, type NamespaceBase, Root, Type } from 'protobufjs/light';
import { isObject } from '../util/collections';
import { messageOf } from '../util/errors';
import { didYouMean, type Nearest, nearest } from '../util/spelling';
import { listSome, printable, quote, snakeCase, truncate } from '../util/text';
import { schema } from './generated/schema';
import { misfit, spellsDefault, tidyScalar, tidyWellKnown } from './json-values';
import { typeNameOf } from './scalars';
import { READ_AS_JSON } from './struct';

const MAX_DEPTH = 100;
const MAX_DETAIL_LENGTH = 300;
const MAX_UNKNOWN_NAMES = 1000;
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

/**
 * Reads JSON as people write it: enums in any case, one item in place of a list, and fields that
 * the schema lacks. Such a field is still an error in a strict message, or if it looks like a slip.
 */
export interface Lenient {
  /** Hears of each field that the schema lacks. Marker fields are left to the decoders. */
  onSkipped(path: string, suggestion?: string): void;
  /**
   * If set, it hears of each faulty field, which is left out, in place of the first being thrown.
   */
  onError?(error: JsonError): void;
}

/** Encodes a message of the schema, named in full: `envoy.config.cluster.v3.Cluster`. */
export function encodeJson(typeName: string, json: unknown, lenient?: Lenient): Uint8Array {
  const type = root.lookupType(typeName);
  return type.encode(readMessage(type, json, '', 0, lenient)).finish();
}

/** Encodes an object that has an `@type`. A type outside the schema gets an empty body. */
export function encodeAny(json: unknown, lenient?: Lenient): EncodedAny {
  return readAny(json, '', 0, lenient);
}

/** The message that a type URL names, if the schema has it. */
export function typeOf(typeUrl: string): Type | undefined {
  return typesByName.get(typeNameOf(typeUrl));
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
const Struct = root.lookupType('google.protobuf.Struct');
const TypedStruct = root.lookupType('xds.type.v3.TypedStruct');
const isWellKnown = (type: Type): boolean => type.parent === Any.parent;

function asObject(json: unknown, path: string): Record<string, unknown> {
  if (!isObject(json)) throw new JsonError(path, 'must be an object');
  return json;
}

function readAny(json: unknown, path: string, depth: number, lenient?: Lenient): EncodedAny {
  const { '@type': typeUrl, ...body } = asObject(json, path);
  if (typeof typeUrl !== 'string' || !typeUrl) {
    throw new JsonError(child(path, '@type'), 'must be a type URL');
  }
  const type = typeOf(typeUrl);
  if (!type) {
    const name = typeNameOf(typeUrl);
    if (READ_AS_JSON.has(name)) {
      const bytes = TypedStruct.encode({
        typeUrl,
        value: readMessage(Struct, body, path, depth + 1, lenient),
      }).finish();
      return { typeUrl: `type.googleapis.com/${TypedStruct.fullName.slice(1)}`, bytes };
    }
    const meant = lenient && search(Any, name, path, lenient);
    if (!meant?.isSlip) return { typeUrl, bytes: NO_BYTES };
    throw new JsonError(child(path, '@type'), `is not a known type${didYouMean(meant.name)}`);
  }
  const message = isWellKnown(type)
    ? readMessage(
        type,
        body.value ?? (type.name === 'Empty' ? {} : undefined),
        child(path, 'value'),
        depth + 1,
        lenient,
      )
    : readMessage(type, body, path, depth + 1, lenient);
  return { typeUrl, bytes: type.encode(message).finish() };
}

/** Walks the structure, to know the path of a fault; protobufjs reads the values. */
function readMessage(
  type: Type,
  json: unknown,
  path: string,
  depth: number,
  lenient?: Lenient,
): object {
  if (depth > MAX_DEPTH) throw new JsonError(path, `is nested more than ${MAX_DEPTH} deep`);
  if (type === Any) {
    if (Object.keys(asObject(json, path)).length === 0) return {};
    const { typeUrl, bytes } = readAny(json, path, depth, lenient);
    return { type_url: typeUrl, value: bytes };
  }
  if (isWellKnown(type)) {
    if (!lenient) return readValue(type, json, path);
    try {
      return fromJson(type, tidyWellKnown(type, json));
    } catch {
      throw new JsonError(path, misfit(type, json));
    }
  }

  const message: Record<string, unknown> = {};
  const keysSeen = new Map<object, string>();
  for (const [key, value] of Object.entries(asObject(json, path))) {
    if (value === undefined) continue;
    const at = child(path, key);
    try {
      const field = fieldsByKey.get(type)?.get(key);
      if (!field) passOver(type, key, at, lenient);
      if (!field || value === null) continue;
      const rival = keysSeen.get(field.partOf ?? field);
      if (rival) throw new JsonError(at, `cannot be set together with ${rival}`);
      keysSeen.set(field.partOf ?? field, key);
      const read = readField(type, field, value, at, depth, lenient);
      if (read !== undefined) message[field.name] = read;
    } catch (error) {
      if (!lenient?.onError || !(error instanceof JsonError)) throw error;
      lenient.onError(error);
    }
  }
  return message;
}

/** What each lenient reading has looked for, since a search costs far more than a field. */
const searches = new WeakMap<Lenient, Map<string, Nearest | undefined>>();

/** The nearest name among a message's fields or, for Any, among the types. */
function search(type: Type, name: string, path: string, lenient?: Lenient): Nearest | undefined {
  const made = (lenient && searches.get(lenient)) ?? new Map<string, Nearest | undefined>();
  if (lenient) searches.set(lenient, made);
  const key = `${type.fullName} ${name}`;
  if (made.has(key)) return made.get(key);
  if (made.size >= MAX_UNKNOWN_NAMES) {
    throw new JsonError(path, `is past the limit of ${MAX_UNKNOWN_NAMES} unknown fields and types`);
  }
  const fields = type.fieldsArray.map(field => field.protoName ?? snakeCase(field.name));
  made.set(key, nearest(name, type === Any ? typesByName.keys() : fields));
  return made.get(key);
}

/** Reports a field that the schema lacks, or throws if it may not be ignored. */
function passOver(type: Type, key: string, path: string, lenient?: Lenient): void {
  const near = search(type, key, path, lenient);
  // Such as the v2 API's `tls_context`: to skip it would leave the connection in plaintext.
  const asksForTls =
    /^(Cluster|FilterChain)$/.test(type.name) && /tls|ssl|transport_?socket/i.test(key);
  if (!lenient || near?.isSlip || asksForTls || type.options?.['(strict)'] === true) {
    throw new JsonError(path, `is not a known field of ${type.name}${didYouMean(near?.name)}`);
  }
  lenient.onSkipped(printable(truncate(path, MAX_DETAIL_LENGTH)), near?.name);
}

function readField(
  parent: Type,
  field: Field,
  given: unknown,
  path: string,
  depth: number,
  lenient?: Lenient,
): unknown {
  const type = field.resolvedType;
  // Only the presence of a marker field matters, and proto3 leaves a default value off the wire.
  if (field.type.startsWith('mesh.')) {
    return isDefault(given) || (lenient && spellsDefault(field, given)) ? undefined : {};
  }
  // The commonest value needs no conversion, and fromJson() costs several times as much as this.
  if (field.type === 'string' && !field.repeated && !field.map && isPlainText(given)) return given;
  const json = lenient && field.repeated && !Array.isArray(given) ? [given] : given;
  if (!(type instanceof Type)) {
    if (lenient && !field.map) return readScalars(parent, field, json, path);
    const message = readValue(parent, { [field.name]: json }, path, type);
    return Object.hasOwn(message, field.name) ? message[field.name] : undefined;
  }
  if (field.map) {
    const map = Object.create(null) as Record<string, object>;
    for (const [key, value] of Object.entries(asObject(json, path))) {
      map[key] = readMessage(type, value, `${path}[${quote(key)}]`, depth + 1, lenient);
    }
    return map;
  }
  if (!field.repeated) return readMessage(type, json, path, depth + 1, lenient);
  if (!Array.isArray(json)) throw new JsonError(path, 'must be an array');
  return Array.from(json, (item, i) =>
    readMessage(type, item, `${path}[${i}]`, depth + 1, lenient),
  );
}

/** Leniently, and item by item, so that a fault has its index. */
function readScalars(parent: Type, field: Field, json: unknown, path: string): unknown {
  const read = (item: unknown, at: string): unknown => {
    const value = tidyScalar(field, item);
    try {
      const message = fromJson(parent, { [field.name]: field.repeated ? [value] : value });
      return Object.getOwnPropertyDescriptor(message, field.name)?.value;
    } catch {
      throw new JsonError(at, misfit(field, item));
    }
  };
  if (!field.repeated) return read(json, path);
  return (json as unknown[]).flatMap((item, i) => read(item, `${path}[${i}]`));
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
