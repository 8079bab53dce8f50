// Headers that concern one connection, and so are not passed on (RFC 9110, section 7.6.1).
import { CONNECTION_HEADERS, HeaderList } from './http-headers';

export const HOP_BY_HOP: ReadonlySet<string> = new Set([...CONNECTION_HEADERS, 'te']);

/** They frame or route a request, or say who is calling (RFC 9110, section 6.5.1). */
export const NOT_A_TRAILER =
  /^(content-length|host|trailer|authorization|cookie|forwarded|x-(real-ip|forwarded-.*|envoy-.*))$/;

/** Some endpoints take a trailer for a header, and no route or filter has seen it. `flat` is edited. */
export function forwardedTrailers(flat: string[]): string[] {
  const list = new HeaderList(flat);
  list.removeWhere(name => NOT_A_TRAILER.test(name) || HOP_BY_HOP.has(name));
  return list.flat;
}

/** The members of a comma-separated header, in lower case. */
export function tokensOf(value: string | undefined): string[] {
  return value ? value.split(',').map(token => token.trim().toLowerCase()) : [];
}

/** Returns the names that `Connection` listed. It can remove only those that its sender wrote. */
export function removeHopByHop(
  headers: HeaderList,
  isSenders?: (name: string) => boolean,
): ReadonlySet<string> {
  const connection = headers.get('connection');
  const isUsual = connection === undefined || connection === 'keep-alive';
  const named = isUsual ? HOP_BY_HOP : new Set(tokensOf(connection));
  const unwanted = isUsual || !isSenders ? named : new Set([...named].filter(isSenders));
  headers.removeWhere(name => HOP_BY_HOP.has(name) || unwanted.has(name));
  return named;
}
