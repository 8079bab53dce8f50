// Headers and trailers in the form that `node:http2` sends.
import { constants } from 'node:http2';
import { CONNECTION_HEADERS } from '../../../routing/http-headers';

export type Fields = Record<string, string | string[]>;

/** HTTP/2 forbids them (RFC 9113, 8.2.2). */
const CONNECTION_FIELDS = new Set([...CONNECTION_HEADERS, 'http2-settings']);
/** Node refuses to repeat most of the headers that it knows by name. */
const JOINED = new Set<unknown>(Object.values(constants).filter(name => name !== 'set-cookie'));
const SPACE = 0x20;

/**
 * Adds names and values in turn to `fields`. In a request, whose `fields` have a method, `host`
 * becomes the authority. Repeats stay apart where they can, since gRPC gives each as a value.
 */
export function toFields(flat: readonly string[], fields = Object.create(null) as Fields): Fields {
  for (let i = 0; i < flat.length; i += 2) {
    const name = flat[i]?.toLowerCase() ?? '';
    const value = withoutPadding(flat[i + 1] ?? '');
    if (CONNECTION_FIELDS.has(name) || (name === 'te' && value !== 'trailers')) continue;
    const earlier = fields[name];
    if (name === 'host' && ':method' in fields) fields[':authority'] = value;
    else if (earlier === undefined || name === 'te') fields[name] = value;
    else if (Array.isArray(earlier)) earlier.push(value);
    else if (JOINED.has(name)) fields[name] = earlier + (name === 'cookie' ? '; ' : ', ') + value;
    else fields[name] = [earlier, value];
  }
  return fields;
}

/** HTTP/1.1 ignores space around a value, where HTTP/2 forbids it (RFC 9113, 8.2.1). */
function withoutPadding(value: string): string {
  let start = 0;
  let end = value.length;
  // `trim` would also take the byte 0xa0.
  while (start < end && value.charCodeAt(start) <= SPACE) start++;
  while (start < end && value.charCodeAt(end - 1) <= SPACE) end--;
  return value.slice(start, end);
}
