// A response's headers, in the forms that undici's handlers take.
import { AsyncResource } from 'node:async_hooks';
import type { HeaderList } from '../../routing/http-headers';

/** The last headers that were encoded. Most of one response's are the same in the next. */
const lastText: string[] = [];
const lastRaw: Buffer[] = [];

/**
 * For a handler of the old kind. Those behind undici's `request`, `stream` and `pipeline` take text
 * as well as Buffers, which saves encoding each header for them to decode again.
 */
export function toRawFor(handler: object, headers: HeaderList): Buffer[] {
  const takesText = handler instanceof AsyncResource && 'responseHeaders' in handler;
  return takesText ? (headers.flat as unknown as Buffer[]) : toRaw(headers);
}

export function toRaw({ flat }: HeaderList): Buffer[] {
  for (let i = 0; i < flat.length; i++) {
    const text = flat[i] as string;
    if (text === lastText[i]) continue;
    lastText[i] = text;
    lastRaw[i] = Buffer.from(text, 'latin1');
  }
  return lastRaw.slice(0, flat.length);
}

export function toObject({ flat }: HeaderList): Record<string, string | string[]> {
  const object: Record<string, string | string[]> = {};
  for (let i = 0; i < flat.length; i += 2) {
    const name = flat[i] as string;
    const value = flat[i + 1] as string;
    const known = Object.hasOwn(object, name) ? object[name] : undefined;
    if (Array.isArray(known)) known.push(value);
    else if (name !== '__proto__') object[name] = known === undefined ? value : [known, value];
  }
  return object;
}
