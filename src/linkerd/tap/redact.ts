import { namesCredential } from '../../routing/describe';
import type { TapHeaders } from './registry';

/** Their values are URLs, whose user part and query may hold a credential. */
const LOCATOR = /^referer$|(location|ur[il]|path)$/;
const REDACTED = Buffer.from('[redacted]');

/** Headers as a tapper may see them. Pseudo-headers are left out: an event has fields for those. */
export function redact(headers: TapHeaders): { name: string; value: Uint8Array }[] {
  const shown = [];
  for (const [given, value] of headers()) {
    const name = given.toLowerCase();
    if (!name.startsWith(':')) shown.push({ name, value: shownValue(name, value) });
  }
  return shown;
}

export function withoutQuery(target: string): string {
  return target.replace(/[?#].*/s, '');
}

function shownValue(name: string, value: string | Uint8Array): Uint8Array {
  if (namesCredential(name)) return REDACTED;
  const text = typeof value === 'string' ? value : Buffer.from(value).toString('latin1');
  const safe = LOCATOR.test(name)
    ? withoutQuery(text).replace(/^([\w+.-]*:?\/\/)[^/]*@/, '$1')
    : text;
  return Buffer.from(safe, 'latin1');
}
