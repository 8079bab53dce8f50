// Keys and the credentials of config sources are held in classes that cannot be printed. What is
// left to hide in a resource's value is the text that requests carry or are compared with.
import { BUILT_IN } from '../../lb/policies';
import { namesCredential } from '../../routing/describe';
import { REDACTED, scrub, withoutText } from '../../telemetry/csds/text';

/** A copy that is plain JSON, and holds no token. */
export function printableValue(value: unknown): unknown {
  return JSON.parse(JSON.stringify(value, hide));
}

function hide(this: Record<string, unknown>, key: string, value: unknown): unknown {
  if (value === undefined) return value;
  if (this[key] instanceof Uint8Array) return REDACTED;
  // A header to add.
  if (key === 'value' && 'keepEmpty' in this) return REDACTED;
  // An entry of a rate limit's descriptor.
  if (key === 'value' && typeof this.key === 'string' && namesCredential(this.key)) return REDACTED;
  if (key === 'test' && namesCredential(String(this.name))) {
    const { kind } = value as { kind: string };
    return kind === 'present' ? value : { kind, value: REDACTED };
  }
  if (key === 'settings' && 'byLocality' in this && !BUILT_IN.has(String(this.name))) {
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
