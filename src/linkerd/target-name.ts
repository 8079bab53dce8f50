import type { TargetName } from '../resources/target-name';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import { NAME_FORM } from './destination/feed';
import { formatHostPort, parseHostPort } from './setting';

const MAX_HOST_LENGTH = 253;

export function withoutScheme(target: string): string {
  return target.replace(/^linkerd:\/\/\//, '');
}

/**
 * `host:port` as the controllers take it: in lower case, with no trailing dot, and 80 by default.
 */
export function canonicalName({ authority, name }: TargetName): string {
  const text = withoutScheme(name).toLowerCase();
  const address = parseHostPort(text) ?? parseHostPort(`${text}:80`);
  if (authority || !address?.port || address.host.length > MAX_HOST_LENGTH) {
    const problem = `${quote(authority || name)} is not a target. Write linkerd:///${NAME_FORM}, with three slashes`;
    throw new XdsError('TARGET_INVALID', problem);
  }
  const { host, port } = address;
  const url = `http://[${host}]`;
  if (host.includes(':') && URL.canParse(url)) return `${new URL(url).hostname}:${port}`;
  return formatHostPort({ host: host.replace(/\.$/, ''), port });
}
