'use strict';

const TYPE = 'type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC';
const ANY = { any: true };

const policy = (permissions = ANY, principals = ANY) => ({
  permissions: [permissions].flat(),
  principals: [principals].flat(),
});

module.exports = {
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
      typed_config: {
        '@type':
          'type.googleapis.com/envoy.extensions.path.match.uri_template.v3.UriTemplateMatchConfig',
        path_template,
      },
    },
  }),
  cidr: (address_prefix, prefix_len) => ({ address_prefix, prefix_len }),
};
