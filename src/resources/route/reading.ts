// What the validators of HTTP settings share.
import type { MessageReader } from '../../wire/runtime';
import type { HttpLevel } from '../model/http';
import { FieldError, Validation } from '../validation';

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
 * Runs `read`. Where a gRPC client or server would accept the resource whatever these settings
 * say, a fault in them is returned as a problem rather than thrown.
 */
export function tolerantly<T>(
  check: Validation,
  read: (check: Validation) => T,
  failing = 'HTTP requests',
): { value?: T; problem?: string } {
  if (check.rules.validatesProxySettings && check.side === 'client') return { value: read(check) };
  const inner = new Validation(check.context);
  inner.outermost = check.outermost;
  try {
    return { value: read(inner) };
  } catch (error) {
    if (!(error instanceof FieldError)) throw error;
    // Every message begins with a path.
    inner.skip(error.message.replace(/ .*/s, ` (${failing} that reach it fail)`));
    return { problem: error.message };
  } finally {
    for (const path of inner.skipped) check.skip(path);
  }
}

/**
 * Fails the requests of a route that has a valid setting which we lack, and nothing else. Under
 * the profile `grpc` its gRPC calls are served, since gRPC's own clients ignore the setting.
 */
export function lacks(field: string, check: Validation, httpOnly = false): HttpLevel {
  const problem = `${field} is not supported`;
  const failsCalls = !httpOnly && check.rules.routesCallsAsHttp;
  check.skip(`${field} (${failsCalls ? '' : 'HTTP '}requests that reach it fail)`);
  return failsCalls ? { problem, grpcProblem: problem } : { problem };
}

/** A copy without the properties that are undefined. */
export function defined<T extends object>(settings: T): Defined<T> {
  const entries = Object.entries(settings).filter(([, value]) => value !== undefined);
  return Object.fromEntries(entries) as Defined<T>;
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
  return values[number] ?? check.reject(field, `is unknown (${number})`);
}

/** Rejects a message that sets more than one of `fields`. */
export function atMostOne(fields: Record<string, unknown>, check: Validation): void {
  const [first, second] = Object.keys(fields).filter(name => fields[name]);
  if (second) check.reject(second, `cannot be set together with \`${first}\``);
}
