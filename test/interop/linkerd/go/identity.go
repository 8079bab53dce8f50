package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"slices"
	"time"

	"github.com/linkerd/linkerd2-proxy-api/go/identity"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// authority is a trust anchor and the issuer that it has signed.
type authority struct {
	root, issuer *x509.Certificate
	key          *ecdsa.PrivateKey
	pool         *x509.CertPool
}

func sign(template, parent *x509.Certificate, public any, key *ecdsa.PrivateKey) (*x509.Certificate, error) {
	template.NotBefore = time.Now().Add(-20 * time.Second)
	template.NotAfter = time.Now().Add(24 * time.Hour)
	der, err := x509.CreateCertificate(rand.Reader, template, parent, public, key)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

func newAuthority() (*authority, error) {
	ca := &authority{pool: x509.NewCertPool()}
	for _, name := range []string{"root.linkerd.cluster.local", "identity.linkerd.cluster.local"} {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		if err != nil {
			return nil, err
		}
		template := &x509.Certificate{
			Subject:               pkix.Name{CommonName: name},
			IsCA:                  true,
			BasicConstraintsValid: true,
			KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		}
		if ca.issuer == nil {
			ca.issuer, ca.key = template, key
		}
		cert, err := sign(template, ca.issuer, key.Public(), ca.key)
		if err != nil {
			return nil, err
		}
		if ca.root == nil {
			ca.root = cert
			ca.pool.AddCert(cert)
		}
		ca.issuer, ca.key = cert, key
	}
	return ca, nil
}

func (ca *authority) issue(name string, public any) (*x509.Certificate, error) {
	return sign(&x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		DNSNames:    []string{name},
		KeyUsage:    x509.KeyUsageDigitalSignature | x509.KeyUsageKeyEncipherment,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, ca.issuer, public, ca.key)
}

// tlsConfig serves either end of a connection. With no name, it has no certificate.
func (ca *authority) tlsConfig(name string) (*tls.Config, error) {
	config := &tls.Config{
		MinVersion: tls.VersionTLS13,
		RootCAs:    ca.pool,
		ClientCAs:  ca.pool,
		ClientAuth: tls.VerifyClientCertIfGiven,
	}
	if name == "" {
		return config, nil
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	leaf, err := ca.issue(name, key.Public())
	if err != nil {
		return nil, err
	}
	config.Certificates = []tls.Certificate{{Certificate: [][]byte{leaf.Raw, ca.issuer.Raw}, PrivateKey: key}}
	return config, nil
}

func clientID(state tls.ConnectionState) string {
	if len(state.PeerCertificates) == 0 || len(state.PeerCertificates[0].DNSNames) == 0 {
		return ""
	}
	return state.PeerCertificates[0].DNSNames[0]
}

type identityServer struct {
	identity.UnimplementedIdentityServer
	ca *authority
}

func checkRequest(csr *x509.CertificateRequest, name string) error {
	key, _ := csr.PublicKey.(*ecdsa.PublicKey)
	switch {
	case key == nil || key.Curve != elliptic.P256():
		return errors.New("the key is not ECDSA P-256")
	case !slices.Equal(csr.DNSNames, []string{name}):
		return errors.New("the identity is not the one DNS name")
	case len(csr.URIs)+len(csr.IPAddresses)+len(csr.EmailAddresses) > 0:
		return errors.New("there are names of other kinds")
	case csr.Subject.CommonName != "" && csr.Subject.CommonName != name:
		return errors.New("the common name is not the identity")
	}
	return csr.CheckSignature()
}

// Certify takes a token to be "token of " and the identity that it proves.
func (s identityServer) Certify(ctx context.Context, request *identity.CertifyRequest) (*identity.CertifyResponse, error) {
	report(ctx, "identity", request)
	csr, err := x509.ParseCertificateRequest(request.CertificateSigningRequest)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if err := checkRequest(csr, request.Identity); err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	if string(request.Token) != "token of "+request.Identity {
		return nil, status.Error(codes.FailedPrecondition, "the token is another account's")
	}
	leaf, err := s.ca.issue(request.Identity, csr.PublicKey)
	if err != nil {
		return nil, status.Error(codes.Internal, err.Error())
	}
	return &identity.CertifyResponse{
		LeafCertificate:          leaf.Raw,
		IntermediateCertificates: [][]byte{s.ca.issuer.Raw},
		ValidUntil:               timestamppb.New(leaf.NotAfter),
	}, nil
}
