import { HeaderList } from '../headers';

export type ParsedHeaders = Readonly<Record<string, string | string[] | undefined>>;

/** Without those that belong to the endpoint's connection, unless that is being handed over. */
export function listHeaders(parsed: ParsedHeaders, upgraded = false): HeaderList {
  const flat: string[] = [];
  for (const name in parsed) {
    const value = parsed[name];
    if (value === undefined || (isHopByHop(name) && !upgraded)) continue;
    if (typeof value === 'string') flat.push(name, value);
    else for (const each of value) flat.push(name, each);
  }
  const headers = new HeaderList(flat);
  const { connection } = parsed;
  if (connection !== undefined && connection !== 'keep-alive' && !upgraded) {
    const named = new Set(
      String(connection)
        .toLowerCase()
        .match(/[^\s,]+/g),
    );
    headers.removeWhere(name => named.has(name));
  }
  return headers;
}

export function listTrailers(parsed: ParsedHeaders): HeaderList | undefined {
  for (const _ in parsed) return listHeaders(parsed);
  return undefined;
}

function isHopByHop(name: string): boolean {
  return (
    name === 'connection' ||
    name === 'keep-alive' ||
    name === 'transfer-encoding' ||
    name === 'proxy-connection' ||
    name === 'upgrade'
  );
}
