import type { OutgoingHttpHeaders } from 'node:http2';
import type { EditableHeaders } from './header-edits';

/** They concern one connection in any version of HTTP (RFC 9110, section 7.6.1). */
export const CONNECTION_HEADERS = [
  'connection',
  'keep-alive',
  'proxy-connection',
  'transfer-encoding',
  'upgrade',
] as const;

/** The headers of a request or a response, in order. Every name is given and kept in lower case. */
export class HeaderList {
  /** The names that its sender wrote with capitals, for `preserve_case`. */
  spellings: string[] | undefined = undefined;

  /** `flat` alternates names and values, as undici and node:http take them. */
  constructor(readonly flat: string[] = []) {}

  /** Repeated headers are joined with commas. */
  get(name: string): string | undefined {
    const { flat } = this;
    let joined: string | undefined;
    for (let i = 0; i < flat.length; i += 2) {
      if (flat[i] === name)
        joined = joined === undefined ? flat[i + 1] : `${joined},${flat[i + 1]}`;
    }
    return joined;
  }

  all(name: string): string[] {
    const { flat } = this;
    const values: string[] = [];
    for (let i = 0; i < flat.length; i += 2)
      if (flat[i] === name) values.push(flat[i + 1] as string);
    return values;
  }

  pairs(): [name: string, value: string][] {
    const { flat } = this;
    const pairs: [string, string][] = [];
    for (let i = 0; i < flat.length; i += 2) pairs.push([flat[i] as string, flat[i + 1] as string]);
    return pairs;
  }

  add(name: string, value: string): void {
    this.flat.push(name, value);
  }

  /** Gives a name in lower case, and notes how it was written. */
  nameOf(written: string): string {
    const name = written.toLowerCase();
    if (name !== written) (this.spellings ??= []).push(written);
    return name;
  }

  set(name: string, value: string): void {
    this.remove(name);
    this.add(name, value);
  }

  remove(name: string): void {
    this.removeWhere(other => other === name);
  }

  removeWhere(unwanted: (name: string) => boolean): void {
    const { flat } = this;
    let kept = 0;
    for (let i = 0; i < flat.length; i += 2) {
      if (unwanted(flat[i] as string)) continue;
      flat[kept++] = flat[i] as string;
      flat[kept++] = flat[i + 1] as string;
    }
    // To set the length is a call out of compiled code, which to pop is not.
    while (flat.length > kept) flat.pop();
  }

  copy(): HeaderList {
    const copy = new HeaderList(this.flat.slice());
    copy.spellings = this.spellings;
    return copy;
  }
}

/** Names and values in turn, as HTTP/1.1 writes them. */
export function headerLines(flat: readonly string[]): string {
  return flat.map((text, i) => (i % 2 ? `${text}\r\n` : `${text}: `)).join('');
}

/** A name as `proper_case_words` spells it. */
export function withCapitals(name: string): string {
  return name.replace(/(?<![a-z\d])[a-z]/g, letter => letter.toUpperCase());
}

/** Writes the names in the head of an HTTP/1.1 message as `spellings` has them. */
export function respelt(head: string, spellings: readonly string[]): string {
  const written = new Map(spellings.map(name => [name.toLowerCase(), name]));
  return head.replace(/(?<=\n)[^:\n]+(?=:)/g, name => written.get(name) ?? name);
}

/** Node throws if one of these is sent over HTTP/2, where they have no meaning. */
const HTTP1_ONLY = new Set(['http2-settings', 'proxy-connection', 'te']);

/** Edits the headers of `node:http2` in place. `fields` must have no prototype. */
export class Http2Headers implements EditableHeaders {
  constructor(readonly fields: OutgoingHttpHeaders) {}

  get(name: string): string | undefined {
    return this.fields[name]?.toString();
  }

  all(name: string): string[] {
    const value = this.fields[name] ?? [];
    return Array.isArray(value) ? value.map(String) : [String(value)];
  }

  /** Node refuses to repeat some headers, so a repeat is joined wherever HTTP allows it. */
  add(name: string, value: string): void {
    const values = [...this.all(name), value];
    if (name === 'set-cookie') this.fields[name] = values;
    else this.set(name, values.join(name === 'cookie' ? '; ' : ','));
  }

  set(name: string, value: string): void {
    if (!HTTP1_ONLY.has(name)) this.fields[name] = value;
  }

  remove(name: string): void {
    delete this.fields[name];
  }

  removeWhere(isUnwanted: (name: string) => boolean): void {
    for (const name of Object.keys(this.fields)) if (isUnwanted(name)) this.remove(name);
  }

  pairs(): [string, string][] {
    return pairsOf(Object.keys(this.fields), this);
  }
}

export function pairsOf(
  names: string[],
  headers: Pick<EditableHeaders, 'all'>,
): [string, string][] {
  return names.flatMap(name => headers.all(name).map((value): [string, string] => [name, value]));
}
