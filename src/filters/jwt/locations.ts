// Where in a request tokens are found, and how they are taken out of it.
import { unescape } from 'node:querystring';
import { NONE } from '../../resources/validation';
import type { StreamRequest } from '../../routing/stream';

/** Providers that name the same place share one object. */
export interface Location {
  readonly kind: 'header' | 'parameter' | 'cookie';
  readonly name: string;
  /** The text that comes before the token in a header. */
  readonly prefix: string;
}

const KIND_ORDER = { cookie: 0, parameter: 1, header: 2 };
const TOKEN_START = /[\w.-]/g;

/** The order in which Envoy checks tokens, which decides whose failure or claims are reported. */
export function inCheckingOrder(a: Location, b: Location): number {
  return (
    KIND_ORDER[a.kind] - KIND_ORDER[b.kind] || (a.name + a.prefix < b.name + b.prefix ? 1 : -1)
  );
}

/** Gives them in the order in which they are checked. */
export function findTokens(location: Location, request: StreamRequest): readonly string[] {
  const { kind, name, prefix } = location;
  if (kind === 'parameter') return findParameter(name, request.search);
  if (kind === 'cookie') return findCookie(name, request.headers.all('cookie'));
  const joined = request.header(name);
  if (joined === undefined) return NONE;
  // Envoy takes each line by itself, except those of `authorization`, which it joins.
  if (name === 'authorization' || !joined.includes(',')) return afterPrefix(joined, prefix);
  const lines = request.headers.all(name);
  return lines.flatMap(line => afterPrefix(line, prefix)).reverse();
}

/** As in Envoy, the prefix may be anywhere, and the token runs to the end of the value. */
function afterPrefix(value: string, prefix: string): readonly string[] {
  if (!prefix) return [value];
  const at = value.indexOf(prefix);
  if (at < 0) return NONE;
  TOKEN_START.lastIndex = at + prefix.length;
  return [TOKEN_START.test(value) ? value.slice(TOKEN_START.lastIndex - 1) : value];
}

function findParameter(name: string, search: string): readonly string[] {
  if (!search) return NONE;
  const pairs = search.slice(1).split('&');
  const pair = pairs.find(each => isParameter(each, name));
  return pair === undefined ? NONE : [unescape(pair.replace(/^[^=]*=?/, ''))];
}

/** `unescape` throws and catches for each malformed escape, which a long query could make costly. */
function isParameter(pair: string, name: string): boolean {
  const key = pair.replace(/=.*/s, '');
  if (!key.includes('%')) return key === name;
  const bytes = key.replace(/%([\da-f]{2})/gi, (_, hex: string) =>
    String.fromCharCode(parseInt(hex, 16)),
  );
  return Buffer.from(bytes, 'latin1').toString() === name;
}

function findCookie(name: string, lines: readonly string[]): readonly string[] {
  const pairs = lines.flatMap(line => line.split(';')).map(pair => pair.trimStart());
  const value = pairs.find(pair => pair.startsWith(`${name}=`))?.slice(name.length + 1);
  return value === undefined ? NONE : [value.replace(/^"(.*)"$/s, '$1')];
}

/** Whether a verified token is taken out of the request. Envoy leaves a cookie where it is. */
export function isRemoved({ kind }: Location, forward: boolean): boolean {
  return !forward && kind !== 'cookie';
}

/** Only a parameter's first value is verified, so its repeats go even if the token is forwarded. */
export function removeToken(location: Location, forward: boolean, request: StreamRequest): void {
  const { kind, name } = location;
  if (kind === 'header' && !forward) request.headers.remove(name);
  if (kind !== 'parameter') return;
  const pairs = request.search.slice(1).split('&');
  const forwarded = forward ? pairs.findIndex(pair => isParameter(pair, name)) : -1;
  const kept = pairs.filter((pair, i) => i === forwarded || !isParameter(pair, name));
  if (kept.length === pairs.length) return;
  request.setTarget?.(kept.length > 0 ? `${request.path}?${kept.join('&')}` : request.path);
}
