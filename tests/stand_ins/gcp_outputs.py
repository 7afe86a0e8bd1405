def computed_outputs(kind, inputs, head_address="10.128.0.2", control_plane=("127.0.0.1:9", "")):
    """What Google would fill in, as far as the components read it."""
    match kind.rpartition(":")[2]:
        case "Address":
            return {"address": head_address}
        case "Account":
            return {"email": f"{inputs['accountId']}@{inputs['project']}.iam.gserviceaccount.com"}
        case "IAMCustomRole":
            return {"name": f"projects/{inputs['project']}/roles/{inputs['roleId']}"}
        case "Cluster":
            return {"endpoint": control_plane[0], "masterAuth": {"clusterCaCertificate": control_plane[1]}}
        case "getCluster":
            addons = {"rayOperatorConfigs": [{"enabled": inputs["name"] != "without-ray"}]}
            return {
                **inputs,
                "id": inputs["name"],
                "endpoint": control_plane[0],
                "masterAuths": [{"clusterCaCertificate": control_plane[1]}],
                "masterVersion": "1.35.1-gke.100",
                "addonsConfigs": [addons],
                "workloadIdentityConfigs": [{"workloadPool": f"{inputs['project']}.svc.id.goog"}],
            }
        case "getProject":
            return {"number": "123456"}
        case "RayOperator":
            return {"hasTokens": True}
    return {}
