// What the validators of HTTP settings share.
import { NOT_IN_VALUE, TOKEN } from '../../util/protocol';
import { quote } from '../../util/text';
import type { MessageReader } from '../../wire/runtime';
import type { HttpLevel } from '../model/http';
import type { Contained, Validation } from '../validation';

type Defined<T> = { [Key in keyof T]?: Exclude<T[Key], undefined> };

/** Decodes the fields that the main decoder left as bytes. Those that match `unused` may be unread. */
export function decodeDeferred<M>(
  decoder: { decode(reader: MessageReader): M },
  { deferred }: { readonly deferred: readonly Uint8Array[] },
  check: Validation,
  unused?: RegExp,
): M {
  return check.decode(decoder, Buffer.concat(deferred), { unused });
}

/**
 * Reads settings that gRPC's own clients ignore. What we lack in them is contained, and so is a
 * fault where those clients would accept the resource. `whom` says whom the problem then fails.
 */
export function tolerantly<T>(check: Validation, read: () => T, whom?: string): Contained<T> {
  const { validatesProxySettings, routesCallsAsHttp } = check.rules;
  const result = validatesProxySettings ? check.contain(read) : check.containAll(read);
  if (result.problem) {
    check.noteFailure(result.problem, whom ?? (routesCallsAsHttp ? 'requests' : 'HTTP requests'));
  }
  return result;
}

/** A level's problem fails its HTTP requests, and its gRPC calls too unless gRPC's rules apply. */
export function failing(problem: string | undefined, check: Validation): HttpLevel {
  if (!problem) return {};
  return check.rules.routesCallsAsHttp ? { problem, grpcProblem: problem } : { problem };
}

/** A copy without the properties that are undefined. */
export function defined<T extends object>(settings: T): Defined<T> {
  const copy: Partial<T> = {};
  for (const key in settings) if (settings[key] !== undefined) copy[key] = settings[key];
  return copy as Defined<T>;
}

export function unlessEmpty<T extends object>(value: T): T | undefined {
  return Object.keys(value).length > 0 ? value : undefined;
}

/** `values` has a meaning for each number of an enum. */
export function fromEnum<T>(
  field: string,
  number: number,
  values: readonly T[],
  check: Validation,
): T {
  return number in values ? (values[number] as T) : check.reject(field, `is unknown (${number})`);
}

/** Rejects a message that sets more than one of `fields`. */
export function atMostOne(fields: Record<string, unknown>, check: Validation): void {
  const [first, second] = Object.keys(fields).filter(name => fields[name]);
  if (second) check.reject(second, `cannot be set together with \`${first}\``);
}

// Text from configuration that ends up in an HTTP message. No error quotes a value: it may be a
// token.

const NOT_IN_PATH = /[^!-~\x80-\xff]/;
const NOT_IN_HOST = /[^\w.~!$&'()*+,;=:%[\]-]/;
const MAX_BYTES = 16_384;

export function token(field: string, text: string, check: Validation): string {
  if (!text) check.reject(field, 'is required');
  if (!TOKEN.test(text))
    check.reject(field, `is ${quote(text)}, which is not a valid name in HTTP`);
  return bytesOf(field, text, check);
}

/** Gives the name in lower case. The header is only read, so it may be a pseudo-header. */
export function headerToRead(field: string, name: string, check: Validation): string {
  token(field, name.replace(/^:(?=.)/, ''), check);
  return name.toLowerCase();
}

export function headerText(field: string, text: string, check: Validation): string {
  const bytes = bytesOf(field, text, check);
  if (NOT_IN_VALUE.test(bytes)) check.reject(field, 'has a line break or other control character');
  return bytes;
}

export function pathText(field: string, text: string, check: Validation): string {
  const bytes = bytesOf(field, text, check);
  if (NOT_IN_PATH.test(bytes)) check.reject(field, 'has a space or a control character');
  return bytes;
}

/** Gives undefined for an empty host. */
export function hostText(field: string, text: string, check: Validation): string | undefined {
  if (NOT_IN_HOST.test(text)) check.reject(field, 'has a character that a host cannot have');
  return bytesOf(field, text, check) || undefined;
}

/** Envoy sends UTF-8, and Node writes each character of a header as one byte. */
function bytesOf(field: string, text: string, check: Validation): string {
  const size = Buffer.byteLength(text);
  if (size > MAX_BYTES) check.reject(field, `is over the limit of ${MAX_BYTES} bytes`);
  return size === text.length ? text : Buffer.from(text).toString('latin1');
}
