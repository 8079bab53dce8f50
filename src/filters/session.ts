// Cookie session affinity (gRFCs A55, A60 and A61).
import { addressesOf } from '../resources/cluster/endpoints';
import { wrongType } from '../resources/type-url';
import type { Validation } from '../resources/validation';
import type { RouteRequest } from '../routing/request';
import { TOKEN } from '../util/protocol';
import { quote } from '../util/text';
import { envoy } from '../wire/generated/session';
import { typeNameOf } from '../wire/scalars';
import type { Filter, FilterType } from './filter';

const { StatefulSession, StatefulSessionPerRoute } =
  envoy.extensions.filters.http.stateful_session.v3;
const { CookieBasedSessionState } = envoy.extensions.http.stateful_session.cookie.v3;
type StatefulSession = envoy.extensions.filters.http.stateful_session.v3.StatefulSession;

const TYPE = 'envoy.extensions.filters.http.stateful_session.v3.StatefulSession';
const COOKIE_STATE = 'envoy.extensions.http.stateful_session.cookie.v3.CookieBasedSessionState';
const ATTRIBUTE_VALUE = /^[ -:<-~]*$/;

interface Cookie {
  readonly name: string;
  readonly path: string;
  /** What follows the value in Set-Cookie. */
  readonly attributes: string;
}

/** With no cookie it does nothing, which is how Istio leaves it for routes to turn on. */
export const session: FilterType<Cookie | undefined> = {
  type: TYPE,
  sides: ['outbound'],
  parse: (bytes, check) => validateSession(check.decode(StatefulSession, bytes), check),
  override: {
    type: `${TYPE}PerRoute`,
    parse(bytes, check) {
      const { statefulSession: message } = check.decode(StatefulSessionPerRoute, bytes);
      if (!message) return undefined;
      return check.within('stateful_session', () => validateSession(message, check));
    },
  },
  create: cookie => cookie && createFilter(cookie),
};

function validateSession({ sessionState }: StatefulSession, check: Validation): Cookie | undefined {
  if (!sessionState) return undefined;
  return check.within('session_state.typed_config', () => {
    const any = sessionState.typedConfig ?? check.reject('', 'is required');
    if (typeNameOf(any.type_url) !== COOKIE_STATE) {
      check.reject('', wrongType(any.type_url, 'not CookieBasedSessionState'));
    }
    const cookie =
      check.decode(CookieBasedSessionState, any.value).cookie ??
      check.reject('cookie', 'is required');
    return check.within('cookie', () => validateCookie(cookie, check));
  });
}

function validateCookie(message: envoy.type.http.v3.Cookie, check: Validation): Cookie {
  const safe = (field: string, text: string, pattern: RegExp): string => {
    if (pattern.test(text)) return text;
    check.reject(field, text ? `is ${quote(text)}, which a cookie cannot hold` : 'is required');
  };
  const name = safe('name', message.name, TOKEN);
  const path = safe('path', message.path, ATTRIBUTE_VALUE) || '/';
  const ttlMs = check.duration('ttl', message.ttl);
  const extras = check.each('attributes', message.attributes, ({ name, value }) => {
    return safe('name', name, TOKEN) + (value && `=${safe('value', value, ATTRIBUTE_VALUE)}`);
  });
  // Rounded up, because a Max-Age of zero deletes the cookie.
  const maxAge = ttlMs ? [`Max-Age=${Math.ceil(ttlMs / 1000)}`] : [];
  return { name, path, attributes: [...maxAge, `Path=${path}`, ...extras, 'HttpOnly'].join('; ') };
}

function createFilter(cookie: Cookie): Filter {
  return {
    pinnedClusters(request) {
      const cluster = readSession(request, cookie)?.cluster;
      // gRFC A60 also shows the name with a prefix, and in quotes.
      return cluster ? [cluster, unquote(cluster).replace(/^cluster:/, '')] : [];
    },
    onRequest(stream) {
      const addresses = readSession(stream.request, cookie)?.addresses;
      if (addresses) stream.preferEndpoint(addresses.split(',').map(unescapeAddress));
      return undefined;
    },
    onResponse({ request, route }, { headers, upstream }) {
      if (!upstream || !route || !pathMatches(request.path, cookie.path)) return;
      const usedFirst = (a: string, b: string): number =>
        Number(b === upstream.address) - Number(a === upstream.address);
      const addresses = addressesOf(upstream.endpoint).sort(usedFirst).map(escapeAddress).join();
      const sent = readSession(request, cookie);
      if (sent?.addresses === addresses && sent.cluster === route.cluster) return;
      const value = Buffer.from(`${addresses};${route.cluster}`).toString('base64');
      headers.add('set-cookie', `${cookie.name}=${value}; ${cookie.attributes}`);
    },
  };
}

/** What a cookie holds is only ever looked up among the route's clusters and their endpoints. */
function readSession(
  request: RouteRequest,
  { name, path }: Cookie,
): { addresses: string; cluster: string } | undefined {
  if (!pathMatches(request.path, path)) return undefined;
  // Repeated headers arrive joined by commas, which a cookie's value may not hold.
  for (const pair of request.header('cookie')?.split(/[;,]/) ?? []) {
    const equals = pair.indexOf('=');
    if (equals < 0 || pair.slice(0, equals).trim() !== name) continue;
    const text = Buffer.from(unquote(pair.slice(equals + 1).trim()), 'base64').toString();
    const [addresses = ''] = text.split(';', 1);
    return { addresses, cluster: text.slice(addresses.length + 1) };
  }
  return undefined;
}

/** RFC 6265, section 5.1.4. */
function pathMatches(path: string, scope: string): boolean {
  return path.startsWith(scope) && (scope.endsWith('/') || (path[scope.length] ?? '/') === '/');
}

function unquote(text: string): string {
  return text.startsWith('"') && text.endsWith('"') ? text.slice(1, -1) : text;
}

/** A Unix socket's path may hold the cookie's own separators. */
function escapeAddress(address: string): string {
  return address.startsWith('unix:') ? address.replace(/[%,;]/g, encodeURIComponent) : address;
}

function unescapeAddress(text: string): string {
  return text.startsWith('unix:') ? text.replace(/%(?:25|2C|3B)/g, decodeURIComponent) : text;
}
