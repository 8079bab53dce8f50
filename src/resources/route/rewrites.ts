import type * as wire from '../../wire/http-routes';
import { validateRegex } from '../matchers';
import type { HostRewrite, PathRewrite, Substitution } from '../model/http';
import type { Validation } from '../validation';
import { atMostOne } from './reading';
import { headerToRead, hostText, pathText } from './text';

export function validatePathRewrite(
  { prefixRewrite, regexRewrite }: Pick<wire.RouteAction, 'prefixRewrite' | 'regexRewrite'>,
  check: Validation,
): PathRewrite | undefined {
  atMostOne({ prefix_rewrite: prefixRewrite, regex_rewrite: regexRewrite }, check);
  if (regexRewrite) return { kind: 'regex', ...substitution('regex_rewrite', regexRewrite, check) };
  if (!prefixRewrite) return undefined;
  return { kind: 'prefix', prefix: pathText('prefix_rewrite', prefixRewrite, check) };
}

export function validateHostRewrite(
  message: wire.RouteAction,
  automatic: boolean,
  check: Validation,
): HostRewrite | undefined {
  const { hostRewriteLiteral, hostRewriteHeader: name, hostRewritePathRegex: regex } = message;
  const host = hostText('host_rewrite_literal', hostRewriteLiteral, check);
  atMostOne(
    {
      host_rewrite_literal: host,
      auto_host_rewrite: automatic,
      host_rewrite_header: name,
      host_rewrite_path_regex: regex,
    },
    check,
  );
  if (host) return { kind: 'literal', host };
  if (name) return { kind: 'header', name: headerToRead('host_rewrite_header', name, check) };
  if (regex) return { kind: 'path', ...substitution('host_rewrite_path_regex', regex, check) };
  return automatic ? { kind: 'endpoint' } : undefined;
}

function substitution(field: string, message: wire.RegexRewrite, check: Validation): Substitution {
  if (!message.pattern?.regex) check.reject(`${field}.pattern`, 'is required');
  return {
    regex: validateRegex(`${field}.pattern`, message.pattern, check),
    substitution: pathText(`${field}.substitution`, message.substitution, check),
  };
}
