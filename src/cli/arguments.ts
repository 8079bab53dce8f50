import { InvalidArgumentError } from 'commander';

const UNIT_MS: Readonly<Record<string, number>> = { ms: 1, s: 1000, m: 60_000 };
const HTTP_URL = /^https?:\/\//i;
const MAX_TIMEOUT_MS = 24 * 3_600_000;

/** Takes seconds, unless a unit says otherwise, and returns milliseconds. */
export function parseTimeout(text: string): number {
  const [, amount, unit = 's'] = /^(\d+(?:\.\d+)?|\.\d+)(ms|s|m)?$/.exec(text.toLowerCase()) ?? [];
  const ms = Number(amount) * (UNIT_MS[unit] ?? NaN);
  if (ms > 0 && ms <= MAX_TIMEOUT_MS) return Math.ceil(ms);
  throw new InvalidArgumentError('Give a time above zero and up to a day, such as 5s or 500ms.');
}

export function parsePort(text: string): number {
  if (/^\d{1,5}$/.test(text) && Number(text) <= 65535) return Number(text);
  throw new InvalidArgumentError('Give a port up to 65535, or 0 for any that is free.');
}

export function parseTarget(text: string): string {
  if (!text) throw new InvalidArgumentError('Give a name, such as orders or xds:///orders.');
  if (HTTP_URL.test(text)) {
    throw new InvalidArgumentError(
      "A target is a name, such as orders. An admin handler's URL goes after dump --from.",
    );
  }
  // It would be printed, and sent to the control plane, as part of a Listener's name.
  if (/:\/\/[^/]*:[^/]*@/.test(text)) {
    throw new InvalidArgumentError('A target cannot hold a password.');
  }
  return text;
}

export const parseTargetOrUrl = (text: string): string =>
  HTTP_URL.test(text) ? text : parseTarget(text);

export const collect = (item: string, earlier: string[] = []): string[] => [...earlier, item];

/** Returns undefined unless each is `name:value`. As in HTTP, repeats are joined. */
export function parseHeaders(lines: readonly string[]): Record<string, string> | undefined {
  const headers = new Map<string, string>();
  for (const line of lines) {
    const [, written, value] = /^\s*(:?[\w!#$%&'*+.^`|~-]+)\s*:(.*)$/.exec(line) ?? [];
    if (written === undefined || value === undefined) return undefined;
    const name = written.toLowerCase();
    headers.set(name, [headers.get(name) ?? [], value.trim()].flat().join(','));
  }
  return Object.fromEntries(headers);
}

/** The address of the dump, given that or the admin handler's. It must be an HTTP URL. */
export function parseDumpUrl(text: string): URL | undefined {
  const whole = text.includes('://') ? text : `http://${text}`;
  const url = URL.canParse(whole) ? new URL(whole) : undefined;
  // A password with a bare `/`, `?` or `#` would be taken for a port and a path, and printed.
  if (!url || !/^https?:$/.test(url.protocol) || /[/?#].*@/.test(whole.replace('://', '')))
    return undefined;
  url.pathname = `${url.pathname.replace(/(\/config_dump)?\/*$/, '')}/config_dump`;
  return url;
}

/** A usage error quotes the argument, which may be a header, or a URL with a password or token. */
export const withoutCredentials = (text: string): string =>
  text
    .replace(/(unknown option '(?:--[\w-]+(?==)|-\w)).*'/s, "$1'")
    .replace(/:\/\/.*@/g, '://')
    .replace(/(:\/\/[^\s?]*)\?[^\s']*/g, '$1');
