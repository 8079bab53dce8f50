import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { Inspected } from './model/listener';
import { fillTemplate, percentDecode } from './xdstp';

/** A target as the user wrote it: `xds://authority/name`, or `xds:///name` with no authority. */
export interface TargetName {
  readonly authority: string;
  readonly name: string;
  /** It is set if this is a Listener's own name, and is never taken for a host and port. */
  readonly isListener?: boolean;
  /** With `isListener`, the `matchId` of the one filter chain that is meant. */
  readonly chain?: string | undefined;
  /** It is set for a connection that is not read as HTTP, and chooses its filter chain. */
  readonly connection?: Inspected | undefined;
}

/** Takes a whole `xds:` URI, whose escapes are decoded, or the name alone. */
export function parseTargetName(text: string): TargetName {
  const [, authority = '', path] = /^xds:(?:\/\/([^/]*))?\/?(.*)$/s.exec(text) ?? [];
  return { authority, name: path === undefined ? text : percentDecode(path) };
}

export function formatTargetName({ authority, name }: TargetName): string {
  return `xds://${authority}${authority && !name ? '' : '/'}${name}`;
}

/** The parts of a bootstrap that turn a target into the name of a Listener (gRFC A47). */
export interface ListenerTemplates {
  readonly listenerTemplate: string;
  readonly authorities?: ReadonlyMap<string, { readonly listenerTemplate: string }>;
}

/** The name of the Listener that a target stands for. */
export function listenerNameOf(
  { authority, name }: TargetName,
  bootstrap: ListenerTemplates,
): string {
  const template = authority
    ? bootstrap.authorities?.get(percentDecode(authority))?.listenerTemplate
    : bootstrap.listenerTemplate;
  if (template === undefined) {
    const advice = name ? '' : `. Did you mean xds:///${authority}, with three slashes?`;
    const problem = `${quote(authority)} was read as an authority, and the bootstrap has no such authority`;
    throw new XdsError('TARGET_INVALID', problem + advice);
  }
  if (!name || name === '*') {
    throw new XdsError('TARGET_INVALID', 'A target must name one Listener, as in xds:///orders');
  }
  return fillTemplate(template, name);
}
