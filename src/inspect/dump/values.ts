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
import { toPlain } from './plain';

/** A copy that is plain JSON, and holds no token. */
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
