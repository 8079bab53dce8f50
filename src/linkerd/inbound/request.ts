import type { RouteRequest } from '../../routing/request';
import type { HeaderStep } from '../routes/header-steps';
import type { PolicyRoute } from './policy';

export const CLIENT_ID = 'l5d-client-id';
const ABSOLUTE_FORM = /^https?:\/\/([\w.:[\]-]*)(?=[/?]|$)/i;
const AUTHORITY = /^(?:[\w.~-]*|\[[\da-f:.]+\])(?::\d*)?$/i;
const NOT_IN_PATH = /[^!-~]|%00/;

/** A request as routes see it, whichever version of HTTP carried it. */
export class InboundRequest implements RouteRequest {
  readonly scheme = 'http';
  authority: string;
  readonly path: string;
  /** With its question mark. */
  readonly query: string;
  /** Set if there is no telling how a handler would read the path or the host. */
  readonly ambiguity: string | undefined;
  /** The headers that differ from what the caller sent. */
  readonly edited = new Set<string>();
  /** Set once it has matched one. */
  route: PolicyRoute | undefined;

  /** `raw` holds names and values in turn. */
  constructor(
    readonly method: string,
    target: string,
    public raw: string[],
  ) {
    const absolute = target.startsWith('/') ? null : ABSOLUTE_FORM.exec(target);
    const rest = absolute ? target.slice(absolute[0].length).replace(/^(?!\/)/, '/') : target;
    const mark = rest.indexOf('?');
    const path = mark < 0 ? rest : rest.slice(0, mark);
    this.query = mark < 0 ? '' : rest.slice(mark);
    const hosts = [...this.all(':authority'), ...this.all('host')];
    this.authority = absolute?.[1] ?? hosts[0] ?? '';
    this.path = path;
    if (NOT_IN_PATH.test(path)) this.ambiguity = 'its path has a character that is not allowed';
    else if (!path.startsWith('/') || rest.includes('#'))
      this.ambiguity = 'its target is not a path';
    else if (hosts.some(host => host !== this.authority)) this.ambiguity = 'it names two hosts';
    else if (!AUTHORITY.test(this.authority)) this.ambiguity = 'its host is malformed';
  }

  get isGrpc(): boolean {
    return this.header('content-type')?.startsWith('application/grpc') === true;
  }

  get headers(): this {
    return this;
  }

  withMethod(method: string): InboundRequest {
    return Object.create(this, { method: { value: method } }) as InboundRequest;
  }

  all(name: string): string[] {
    const { raw } = this;
    const values = [];
    for (let i = 0; i < raw.length; i += 2) {
      const key = raw[i];
      if (key?.length === name.length && key.toLowerCase() === name) values.push(raw[i + 1] ?? '');
    }
    return values;
  }

  header(name: string): string | undefined {
    if (name === ':method') return this.method;
    if (name === ':authority' || name === 'host') return this.authority;
    if (name === ':path') return this.path + this.query;
    const values = this.all(name);
    return values.length > 0 ? values.join(',') : undefined;
  }

  queryParameter(name: string): string | undefined {
    return new URLSearchParams(this.query).get(name) ?? undefined;
  }

  /** With no `value`, removes the header. */
  set(name: string, value?: string): void {
    if (this.all(name).length > 0) {
      this.raw = this.raw.filter((_, i, raw) => raw[i - (i % 2)]?.toLowerCase() !== name);
      this.edited.add(name);
    }
    if (value !== undefined) this.add(name, value);
  }

  edit(steps: readonly HeaderStep[]): void {
    for (const { kind, name, value } of steps) {
      if (kind === 'add') this.add(name, value);
      else this.set(name, kind === 'set' ? value : undefined);
      if (name === 'host') this.authority = value;
    }
  }

  /** Makes the edits to the object that Node parsed the headers into. */
  writeTo(headers: Record<string, unknown>): void {
    for (const name of this.edited) {
      const values = this.all(name);
      if (values.length > 0) headers[name] = values.join(name === 'cookie' ? '; ' : ', ');
      else delete headers[name];
    }
  }

  private add(name: string, value: string): void {
    this.raw.push(name, value);
    this.edited.add(name);
  }
}
