import type { OutgoingHttpHeaders } from 'node:http2';
import type { EditableHeaders } from './header-edits';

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
