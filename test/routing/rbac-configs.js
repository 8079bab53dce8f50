'use strict';

const TYPE = 'type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC';
const ANY = { any: true };

const policy = (permissions = ANY, principals = ANY) => ({
  permissions: [permissions].flat(),
  principals: [principals].flat(),
});

const extension = (type, fields) => ({
  name: 'extension',
  typed_config: { '@type': `type.googleapis.com/${type}`, ...fields },
});
const commonInput = (type, fields) =>
  extension(`envoy.extensions.matching.common_inputs.${type}`, fields);
const keys = path => path.map(key => ({ key }));
const custom = (input, type, fields) => ({
  single_predicate: { input, custom_match: extension(type, fields) },
});

/** The parts of an xds.type.matcher.v3.Matcher. */
const matching = {
  extension,
  action: (action, name = action) => ({
    action: extension('envoy.config.rbac.v3.Action', { name, action }),
  }),
  /** Each entry is a predicate and what follows from it. */
  list: (entries, on_no_match) => ({
    matcher_list: { matchers: entries.map(([predicate, on_match]) => ({ predicate, on_match })) },
    on_no_match,
  }),
  tree: (input, kind, map, on_no_match) => ({
    matcher_tree: { input, [`${kind}_match_map`]: { map } },
    on_no_match,
  }),
  headerInput: header_name =>
    extension('envoy.type.matcher.v3.HttpRequestHeaderMatchInput', { header_name }),
  networkInput: (name, fields) => commonInput(`network.v3.${name}Input`, fields),
  sslInput: name => commonInput(`ssl.v3.${name}Input`),
  is: (input, value_match) => ({ single_predicate: { input, value_match } }),
  inRanges: (input, ...cidr_ranges) =>
    custom(input, 'envoy.extensions.matching.input_matchers.ip.v3.Ip', {
      cidr_ranges,
      stat_prefix: 'ip',
    }),
  hasMetadata: (filter, path, value, invert) =>
    custom(
      commonInput('network.v3.DynamicMetadataInput', { filter, path: keys(path) }),
      'envoy.extensions.matching.input_matchers.metadata.v3.Metadata',
      { value, invert },
    ),
  cel: expr =>
    custom(
      extension('xds.type.matcher.v3.HttpAttributesCelMatchInput'),
      'xds.type.matcher.v3.CelMatcher',
      { expr_match: { cel_expr_parsed: { expr } } },
    ),
};

module.exports = {
  matching,
  metadata: (filter, path, value, invert) => ({
    metadata: { filter, path: keys(path), value, invert },
  }),
  TYPE,
  ANY,
  policy,
  allow: policies => ({ action: 'ALLOW', policies }),
  deny: policies => ({ action: 'DENY', policies }),
  rbac: (config, more) => ({ name: 'rbac', typed_config: { '@type': TYPE, ...config }, ...more }),
  perRoute: rbac => ({ rbac: { '@type': `${TYPE}PerRoute`, rbac } }),
  named: principal_name => ({ authenticated: { principal_name } }),
  header: (name, exact, more) => ({ header: { name, string_match: { exact }, ...more } }),
  path: path => ({ url_path: { path } }),
  template: path_template => ({
    uri_template: {
      name: 'template',
      typed_config: {
        '@type':
          'type.googleapis.com/envoy.extensions.path.match.uri_template.v3.UriTemplateMatchConfig',
        path_template,
      },
    },
  }),
  cidr: (address_prefix, prefix_len) => ({ address_prefix, prefix_len }),
};
