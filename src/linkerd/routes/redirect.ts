import { hostText, pathText } from '../../resources/route/text';
import type { Validation } from '../../resources/validation';
import { readStatus } from './check';
import type * as wire from './wire';

/** What is unset stays as the request has it. */
export interface Redirect {
  readonly status: number;
  readonly scheme: string | undefined;
  readonly host: string | undefined;
  readonly port: number | undefined;
  /** Replaces the path and the query. */
  readonly full: string | undefined;
  /** Replaces the prefix that the route matched. */
  readonly prefix: string | undefined;
}

interface Origin {
  readonly scheme: string;
  readonly authority: string;
  readonly path: string;
  readonly search: string;
}

const SCHEMES = ['http', 'https'];
const DEFAULT_PORTS: Readonly<Record<string, number | undefined>> = { http: 80, https: 443 };

export function readRedirect(message: wire.Redirect, check: Validation): Redirect {
  const { scheme: given, port, path } = message;
  const scheme = given ? (given.unregistered ?? SCHEMES[given.registered ?? -1] ?? '') : undefined;
  if (scheme !== undefined && !/^[a-z][a-z\d+.-]{0,63}$/i.test(scheme)) {
    check.reject('scheme', 'is not a valid scheme');
  }
  if (port > 65535) check.reject('port', `is ${port}, above 65535`);
  const readPath = (kind: 'full' | 'prefix'): string | undefined => {
    if (path?.replace !== kind) return undefined;
    const text = path[kind] ?? '';
    if (!text.startsWith('/')) check.reject(`path.${kind}`, 'does not begin with a slash');
    return pathText(`path.${kind}`, text, check);
  };
  return {
    status: readStatus('status', message.status || 301, check),
    scheme,
    host: hostText('host', message.host, check),
    port: port || undefined,
    full: readPath('full'),
    prefix: readPath('prefix'),
  };
}

/** Undefined if it would lead back to where the request is, which Linkerd forwards instead. */
export function locationOf(
  redirect: Redirect,
  from: Origin,
  prefixLength: number,
): string | undefined {
  const scheme = redirect.scheme ?? from.scheme;
  let target = redirect.full ?? from.path + from.search;
  if (redirect.prefix !== undefined) {
    const rest = from.path.slice(prefixLength);
    const tail = rest === '' || rest.startsWith('/') ? rest : `/${rest}`;
    const head =
      tail && redirect.prefix.endsWith('/') ? redirect.prefix.slice(0, -1) : redirect.prefix;
    target = head + tail + from.search;
  }
  const location = `${scheme}://${authorityOf(redirect, scheme, from.authority)}${target}`;
  const here = `${from.scheme}://${from.authority}${from.path}${from.search}`;
  return location === here ? undefined : location;
}

function authorityOf({ host, port }: Redirect, scheme: string, authority: string): string {
  if (host && port) return `${host}:${port}`;
  if (!host && !port) return authority;
  const oldPort = /:(\d+)$/.exec(authority);
  const name = host ?? authority.slice(0, oldPort?.index);
  const number = port ?? Number(oldPort?.[1]);
  return !number || number === DEFAULT_PORTS[scheme] ? name : `${name}:${number}`;
}
