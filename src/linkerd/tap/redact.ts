import { namesCredential, REDACTED, scrub } from '../../routing/describe';
import type { TapHeaders } from './registry';

/** Their values are URLs, whose user part and query may hold a credential. */
const LOCATOR = /^referer$|(location|ur[il]|path)$/;
/** An HTTP authentication scheme, or the start of a JWT, shows a credential under any name. */
const CREDENTIAL = /^(?:bearer|basic) |\beyJ[\w-]{8}/i;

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
  const text = typeof value === 'string' ? value : Buffer.from(value).toString('latin1');
  if (namesCredential(name) || CREDENTIAL.test(text)) return Buffer.from(REDACTED);
  const safe = LOCATOR.test(name)
    ? withoutQuery(text).replace(/^([\w+.-]*:?\/\/)[^/]*@/, '$1')
    : scrub(text);
  return Buffer.from(safe, 'latin1');
}
