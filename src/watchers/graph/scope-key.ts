import type { KeyFragment } from '../../resources/model/scopes';

/** What a scope is chosen by. */
export interface KeyedRequest {
  readonly path: string;
  /** Only a repeated header's first value goes into a key. `name` is in lower case. */
  firstHeader(name: string): string | undefined;
}

/** One part of the request's key, or undefined if it lacks that part. */
export function readFragment(
  { header, separator, element }: KeyFragment,
  request: KeyedRequest,
  authority: string | undefined,
): string | undefined {
  const value = readHeader(header, request, authority);
  if (value === undefined) return undefined;
  const elements = separator ? value.split(separator) : [value];
  if (typeof element === 'number') return elements[element];
  for (const text of elements) {
    const at = text.indexOf(element.separator);
    // An element with no separator is a key with an empty value.
    if (at < 0 && text === element.key) return '';
    if (at >= 0 && text.slice(0, at) === element.key) {
      return text.slice(at + element.separator.length);
    }
  }
  return undefined;
}

function readHeader(
  name: string,
  request: KeyedRequest,
  authority: string | undefined,
): string | undefined {
  if (name === ':authority' || name === 'host') return authority ?? request.firstHeader('host');
  return name === ':path' ? request.path : request.firstHeader(name);
}
