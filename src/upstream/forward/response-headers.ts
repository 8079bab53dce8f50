import { HeaderList } from '../../routing/http-headers';

/** Takes over `flat`, and leaves out the headers that belong to the endpoint's connection. */
export function endToEnd(flat: string[]): HeaderList {
  let named: string | undefined;
  let kept = 0;
  for (let i = 0; i < flat.length; i += 2) {
    const name = flat[i] as string;
    const value = flat[i + 1] as string;
    if (!isHopByHop(name)) {
      flat[kept++] = name;
      flat[kept++] = value;
    } else if (name === 'connection' && value !== 'keep-alive') {
      named = `${named ?? ''},${value}`;
    }
  }
  // Setting the length costs more, and frees the room that added headers would use.
  while (flat.length > kept) flat.pop();
  const headers = new HeaderList(flat);
  if (named !== undefined) {
    const names = new Set(named.toLowerCase().match(/[^\s,]+/g));
    headers.removeWhere(name => names.has(name));
  }
  return headers;
}

/** `CONNECTION_HEADERS`, spelt out, since this runs for every header of every response. */
function isHopByHop(name: string): boolean {
  return (
    name === 'connection' ||
    name === 'keep-alive' ||
    name === 'transfer-encoding' ||
    name === 'proxy-connection' ||
    name === 'upgrade'
  );
}
