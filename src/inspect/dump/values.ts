// Keys and the credentials of config sources are held in classes that cannot be printed. What is
// left to hide in a resource's value is the text that requests carry or are compared with.
import { BUILT_IN } from '../../lb/policies';
import {
  isPublicHeader,
  namesCredential,
  REDACTED,
  scrub,
  withoutText,
} from '../../routing/describe';
import type { XdsError } from '../../util/errors';
import type { ErrorDump } from './types';

/** Returns a copy that is plain JSON, and holds no token. */
export function printableValue(value: unknown): unknown {
  return toPlain(value, hide);
}

function hide(owner: Record<string, unknown>, key: string, value: unknown): unknown {
  if (value instanceof Uint8Array || (key === 'abortBody' && value)) return REDACTED;
  // A header to add.
  if (key === 'value' && 'keepEmpty' in owner) return REDACTED;
  // An entry of a rate limit's descriptor.
  if (key === 'value' && value && typeof owner.key === 'string') return REDACTED;
  // The header values that choose a scope.
  if (key === 'key' && 'onDemand' in owner) return withoutText(value);
  if (key === 'test' && !isPublicHeader(String(owner.name))) {
    const { kind } = value as { kind: string };
    return kind === 'present' ? value : { kind, value: REDACTED };
  }
  if (key === 'settings' && 'byLocality' in owner && !BUILT_IN.has(String(owner.name))) {
    return withoutText(value);
  }
  // A layer of runtime settings.
  if (key === 'values' && value && !Array.isArray(value)) {
    const entries = Object.entries<unknown>(value as Record<string, unknown>);
    return Object.fromEntries(
      entries.map(([k, v]) => [k, namesCredential(k) ? withoutText(v) : v]),
    );
  }
  return typeof value === 'string' ? scrub(value) : value;
}

type Edit = (owner: Record<string, unknown>, key: string, value: unknown) => unknown;

/** Gives what a trip through JSON text would, at less cost. `edit` sees each member. */
export function toPlain(given: unknown, edit?: Edit): unknown {
  const value = hasToJson(given) ? given.toJSON() : given;
  if (typeof value === 'number') return Number.isFinite(value) ? value : null;
  if (typeof value === 'function') return undefined;
  if (!value || typeof value !== 'object') return value;
  const owner = value as Record<string, unknown>;
  const member = (key: string, item: unknown): unknown =>
    item === undefined ? item : toPlain(edit ? edit(owner, key, item) : item, edit);
  if (Array.isArray(value)) return value.map(item => member('', item) ?? null);
  const copy: Record<string, unknown> = {};
  for (const key of Object.keys(owner)) {
    const item = member(key, owner[key]);
    if (item === undefined) continue;
    // Some keys are a control plane's, and assigning this one would set the prototype.
    if (key === '__proto__') Object.defineProperty(copy, key, { value: item, enumerable: true });
    else copy[key] = item;
  }
  return copy;
}

function hasToJson(value: unknown): value is { toJSON(): unknown } {
  return typeof value === 'object' && typeof (value as { toJSON?: unknown })?.toJSON === 'function';
}

export function dumpError(error: XdsError | undefined): ErrorDump | undefined {
  return error && { code: error.code, stage: error.stage, message: error.message };
}
