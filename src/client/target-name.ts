import { fillTemplate, isXdstp, percentDecode } from '../resources/xdstp';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { Bootstrap } from './bootstrap';

/** A target as the user wrote it: `xds://authority/name`, or `xds:///name` with no authority. */
export interface TargetName {
  readonly authority: string;
  readonly name: string;
}

/** Takes a whole `xds:` URI, or the name alone. */
export function parseTargetName(text: string): TargetName {
  const [, authority = '', name = text] = /^xds:(?:\/\/([^/]*))?\/?(.*)$/s.exec(text) ?? [];
  return { authority, name };
}

export function formatTargetName({ authority, name }: TargetName): string {
  return `xds://${authority}${authority && !name ? '' : '/'}${name}`;
}

/** The name of the Listener that a target stands for. */
export function listenerNameOf({ authority, name }: TargetName, bootstrap: Bootstrap): string {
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
  // A target is a URI, so what it has escaped already is not escaped twice.
  return fillTemplate(template, isXdstp(template) ? percentDecode(name) : name);
}
